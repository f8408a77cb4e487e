cmake_minimum_required(VERSION 3.20)
project(fpjit_aarch64 LANGUAGES C)

include(../../cmake/core.cmake)
include(../conform.cmake)

add_library(fpjit-llvm MODULE remote_module.c)
target_link_libraries(fpjit-llvm PRIVATE fpjit_options)

# For exported kernels. No module lies beside it.
add_library(fpjit SHARED)
target_link_libraries(fpjit PRIVATE fpjit_core)
set_target_properties(fpjit PROPERTIES LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/runtime")
