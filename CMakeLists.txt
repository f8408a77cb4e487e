cmake_minimum_required(VERSION 3.20)
project(fpjit VERSION 0.1.0 LANGUAGES C
    DESCRIPTION "Cast, scale and GEMM kernels for any float format, compiled at run time")

option(FPJIT_BUILD_COMPILER "Build libfpjit-llvm (needs LLVM). Without it, kernels come from bundles" ON)
option(FPJIT_BUILD_CLI "Build the fpjit command and libfpjit-files (needs Jansson and PCRE2)" ON)
option(FPJIT_BUILD_TESTS "Build the tests (needs Criterion) and the benchmarks" OFF)
string(COMPARE EQUAL "${CMAKE_SOURCE_DIR}" "${PROJECT_SOURCE_DIR}" is_top_level)
option(FPJIT_INSTALL "Install fpjit with the project" ${is_top_level})

if(NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
    set(CMAKE_BUILD_TYPE Release)
endif()

include(cmake/core.cmake)

add_library(fpjit SHARED)
target_link_libraries(fpjit PRIVATE fpjit_core)
target_include_directories(fpjit PUBLIC "$<BUILD_INTERFACE:${FPJIT_ROOT}/include>")
# Our fork handlers and threads must not outlive the code that they run.
target_link_options(fpjit PRIVATE ${no_undefined_symbols} LINKER:-z,nodelete LINKER:--gc-sections
    LINKER:-Bsymbolic-functions)
add_library(fpjit::fpjit ALIAS fpjit)

if(FPJIT_BUILD_COMPILER)
    enable_language(CXX)
    include(cmake/llvm.cmake)
    add_dependencies(fpjit fpjit-llvm)
endif()

find_package(PkgConfig)

if(FPJIT_BUILD_CLI)
    include(cmake/files.cmake)

    file(GLOB cli_sources CONFIGURE_DEPENDS src/cli/*.c)
    add_executable(fpjit-cli ${cli_sources})
    set_target_properties(fpjit-cli PROPERTIES OUTPUT_NAME fpjit EXPORT_NAME cli)
    target_link_libraries(fpjit-cli PRIVATE fpjit_files fpjit_explore)
    add_dependencies(fpjit-cli fpjit-files)

    add_executable(fpjit-demo demo/demo.c demo/weights.c src/explore/loss.c src/cli/report.c)
    target_link_libraries(fpjit-demo PRIVATE fpjit_files)
endif()

include(cmake/install.cmake)

if(FPJIT_BUILD_TESTS)
    enable_testing()
    add_subdirectory(examples)
    add_subdirectory(tests)
    add_subdirectory(bench)
endif()
