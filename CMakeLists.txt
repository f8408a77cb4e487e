cmake_minimum_required(VERSION 3.20)
project(fpjit VERSION 0.1.0 LANGUAGES C CXX)

option(FPJIT_BUILD_CLI "Build the fpjit command and libfpjit-files (needs Jansson)" ON)
option(FPJIT_BUILD_TESTS "Build the tests (needs Criterion) and the benchmarks" OFF)

if(NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
    set(CMAKE_BUILD_TYPE Release)
endif()

include(cmake/core.cmake)
include(cmake/llvm.cmake)

add_library(fpjit SHARED)
target_link_libraries(fpjit PRIVATE fpjit_core)
target_include_directories(fpjit PUBLIC include)
# Our fork handlers and threads must not outlive the code that they run.
target_link_options(fpjit PRIVATE LINKER:-z,defs LINKER:-z,nodelete)
add_dependencies(fpjit fpjit-llvm)

find_package(PkgConfig)

if(FPJIT_BUILD_CLI)
    include(cmake/files.cmake)

    file(GLOB cli_sources CONFIGURE_DEPENDS src/cli/*.c)
    add_executable(fpjit-cli ${cli_sources})
    set_target_properties(fpjit-cli PROPERTIES OUTPUT_NAME fpjit)
    target_link_libraries(fpjit-cli PRIVATE fpjit_files fpjit_explore)
    add_dependencies(fpjit-cli fpjit-files)

    add_executable(fpjit-demo demo/demo.c demo/weights.c src/cli/measure.c src/cli/report.c)
    target_link_libraries(fpjit-demo PRIVATE fpjit_files)
endif()

# The wheel holds the libraries and the command side by side, inside the Python package.
if(SKBUILD)
    set(wheel_targets fpjit fpjit-llvm fpjit-files fpjit-cli)
    set_target_properties(${wheel_targets} PROPERTIES INSTALL_RPATH $ORIGIN)
    install(TARGETS ${wheel_targets} DESTINATION fpjit)
endif()

if(FPJIT_BUILD_TESTS)
    enable_testing()
    add_subdirectory(tests)
    add_subdirectory(bench)
endif()
