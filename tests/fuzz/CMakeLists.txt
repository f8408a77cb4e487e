# A project of its own, for clang. It needs no LLVM module, since no reader compiles.
cmake_minimum_required(VERSION 3.20)
project(fpjit_fuzz LANGUAGES C)

add_compile_options(-O1 -g -fsanitize=fuzzer-no-link,address,undefined -fno-sanitize-recover=all)
add_link_options(-fsanitize=fuzzer,address,undefined)
include(../../cmake/core.cmake)

find_package(PkgConfig REQUIRED)
pkg_check_modules(JANSSON REQUIRED IMPORTED_TARGET jansson)
pkg_check_modules(PCRE2 REQUIRED IMPORTED_TARGET libpcre2-8)
file(GLOB_RECURSE file_sources CONFIGURE_DEPENDS "${FPJIT_ROOT}/src/files/*.c")
list(FILTER file_sources EXCLUDE REGEX "/src/files/api/[^/]*$")
add_executable(fpjit-fuzz readers.c code_readers.c ${file_sources})
target_link_libraries(fpjit-fuzz PRIVATE fpjit_core PkgConfig::JANSSON PkgConfig::PCRE2)
