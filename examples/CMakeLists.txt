# A project of its own. It takes an installed fpjit, or fetches one:
#
#     cmake -S examples -B build/examples -DCMAKE_PREFIX_PATH=PREFIX
#     cmake -S examples -B build/examples -DFPJIT_GIT_URL=URL
cmake_minimum_required(VERSION 3.20)
project(fpjit_examples LANGUAGES C)

set(FPJIT_GIT_URL "" CACHE STRING "Build fpjit from this repository, in place of an installed one")
set(FPJIT_GIT_TAG main CACHE STRING "Its branch, tag or commit")

if(FPJIT_GIT_URL)
    include(FetchContent)
    FetchContent_Declare(fpjit GIT_REPOSITORY "${FPJIT_GIT_URL}" GIT_TAG "${FPJIT_GIT_TAG}")
    FetchContent_MakeAvailable(fpjit)
elseif(NOT TARGET fpjit::fpjit)
    find_package(fpjit 0.1 REQUIRED)
endif()
find_package(Threads REQUIRED)

add_executable(example-quantize quantize.c)
target_link_libraries(example-quantize PRIVATE fpjit::fpjit)

add_executable(example-gpu gpu.c)
target_link_libraries(example-gpu PRIVATE fpjit::fpjit)

add_executable(example-runtime runtime/main.c runtime/model.c runtime/team.c)
target_compile_definitions(example-runtime PRIVATE _DEFAULT_SOURCE)
target_link_libraries(example-runtime PRIVATE fpjit::files Threads::Threads m)

# With the folder that holds what `example-decoder --export` wrote, it needs no compiler to run.
set(DECODER_KERNELS "" CACHE PATH "The folder of the decoder's kernels.o and kernels.h")
add_executable(example-decoder decoder/main.c decoder/model.c decoder/decoder.c)
target_compile_definitions(example-decoder PRIVATE _DEFAULT_SOURCE)
target_link_libraries(example-decoder PRIVATE fpjit::files m)
if(DECODER_KERNELS)
    target_sources(example-decoder PRIVATE "${DECODER_KERNELS}/kernels.o")
    target_compile_definitions(example-decoder PRIVATE KERNELS_HEADER="${DECODER_KERNELS}/kernels.h")
endif()
