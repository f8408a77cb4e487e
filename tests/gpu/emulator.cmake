# The test driver and the wrapper around NVRTC. They have a directory of their own, and are never
# installed.
set(emulator_directory "${PROJECT_BINARY_DIR}/emulator")

file(GLOB driver_sources CONFIGURE_DEPENDS "${CMAKE_CURRENT_LIST_DIR}/driver/*.c")
add_library(fpjit-test-driver SHARED ${driver_sources}
    "${FPJIT_ROOT}/src/base/arena.c" "${FPJIT_ROOT}/src/base/error.c")
set_target_properties(fpjit-test-driver PROPERTIES OUTPUT_NAME cuda SOVERSION 1)
# It runs only where it is built, and vector instructions make it several times faster.
target_compile_options(fpjit-test-driver PRIVATE -march=native -fno-math-errno -fno-trapping-math
    -fno-sanitize=all)

add_library(fpjit-test-nvrtc SHARED "${CMAKE_CURRENT_LIST_DIR}/nvrtc_wrapper.c"
    "${FPJIT_ROOT}/src/os/disk_cache.c" "${FPJIT_ROOT}/src/base/digest.c" "${FPJIT_ROOT}/src/base/error.c")
set_target_properties(fpjit-test-nvrtc PROPERTIES OUTPUT_NAME nvrtc-wrapper)

foreach(target fpjit-test-driver fpjit-test-nvrtc)
    set_target_properties(${target} PROPERTIES LIBRARY_OUTPUT_DIRECTORY "${emulator_directory}")
    target_include_directories(${target} PRIVATE "${FPJIT_ROOT}/tests")
    target_link_libraries(${target} PRIVATE fpjit_options Threads::Threads ${CMAKE_DL_LIBS} m)
endforeach()

# ./dev installs NVIDIA's pip package into the tests' Python if this finds nothing.
get_filename_component(python_root "${FPJIT_TEST_PYTHON}/../.." ABSOLUTE)
file(GLOB pip_directories "${python_root}/lib/python3*/site-packages/nvidia/cu*/lib")
set(toolkit_roots $ENV{CUDA_HOME} $ENV{CUDA_PATH} /usr/local/cuda)
find_file(FPJIT_TEST_NVRTC NAMES libnvrtc.so.13 libnvrtc.so.12
    HINTS ${toolkit_roots} ${pip_directories} PATH_SUFFIXES lib64 lib NO_DEFAULT_PATH)
find_file(FPJIT_TEST_STUB libcuda.so HINTS ${toolkit_roots} PATH_SUFFIXES lib64/stubs NO_DEFAULT_PATH)
find_path(FPJIT_TEST_CUDA_HEADERS cuda_fp4.h HINTS ${toolkit_roots} PATH_SUFFIXES include NO_DEFAULT_PATH)

get_filename_component(nvrtc_directory "${FPJIT_TEST_NVRTC}" DIRECTORY)
set(emulated
    "FPJIT_CUDA_DRIVER=$<TARGET_SONAME_FILE:fpjit-test-driver>"
    "FPJIT_NVRTC=$<TARGET_FILE:fpjit-test-nvrtc>"
    "TEST_NVRTC_REAL=${FPJIT_TEST_NVRTC}" "TEST_DRIVER_STUB=${FPJIT_TEST_STUB}"
    "FPJIT_TEST_DATA=${FPJIT_ROOT}/../shared/data" "LD_LIBRARY_PATH=${nvrtc_directory}")

# For `./dev gpu-trial`.
list(JOIN emulated "\n" emulated_lines)
file(GENERATE OUTPUT "${emulator_directory}/environment" CONTENT "${emulated_lines}\n")

# A test that runs through the test driver, on GPUs of these compute capabilities.
function(add_emulated_test name gpus)
    add_test(NAME ${name} COMMAND ${ARGN})
    set_tests_properties(${name} PROPERTIES LABELS emulated
        ENVIRONMENT "${emulated};FPJIT_TEST_DEVICE=cuda;TEST_DRIVER_GPUS=${gpus}")
endfunction()

# With a toolkit at hand, what we say of CUDA is held against NVIDIA's own headers.
if(FPJIT_TEST_CUDA_HEADERS)
    add_executable(fpjit-check-narrow gpu/check_narrow.cpp gpu/check_headers.c gpu/driver/narrow.c)
    target_include_directories(fpjit-check-narrow SYSTEM PRIVATE "${FPJIT_TEST_CUDA_HEADERS}")
    target_include_directories(fpjit-check-narrow PRIVATE . "${FPJIT_ROOT}/src" "${FPJIT_ROOT}/include")
    add_test(NAME cuda_headers COMMAND fpjit-check-narrow)
else()
    message(STATUS "No CUDA headers: the test that compares with them is left out")
endif()
