cmake_minimum_required(VERSION 3.20)
project(fpjit_aarch64 LANGUAGES C)

include(../../cmake/core.cmake)
include(../conform.cmake)

add_library(fpjit-llvm MODULE remote_module.c)
target_link_libraries(fpjit-llvm PRIVATE fpjit_options)
