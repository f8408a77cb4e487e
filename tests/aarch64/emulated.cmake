# The library and the conformance checks, built for AArch64 and run under qemu-user.
find_program(AARCH64_CC aarch64-linux-gnu-gcc REQUIRED)
find_program(QEMU_AARCH64 NAMES qemu-aarch64 qemu-aarch64-static REQUIRED)

add_executable(fpjit-compile-for aarch64/compile_for.c)
target_link_libraries(fpjit-compile-for PRIVATE fpjit_core)
add_dependencies(fpjit-compile-for fpjit-llvm)

include(ExternalProject)
ExternalProject_Add(aarch64
    SOURCE_DIR "${CMAKE_CURRENT_LIST_DIR}"
    BINARY_DIR "${PROJECT_BINARY_DIR}/aarch64"
    CMAKE_ARGS -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 -DCMAKE_BUILD_TYPE=Release
        "-DCMAKE_C_COMPILER=${AARCH64_CC}" "-DXXHASH_INCLUDE_DIR=${XXHASH_INCLUDE_DIR}"
    BUILD_ALWAYS ON
    INSTALL_COMMAND "")

execute_process(COMMAND "${AARCH64_CC}" -print-file-name=libc.so.6
    OUTPUT_VARIABLE aarch64_libc OUTPUT_STRIP_TRAILING_WHITESPACE)
get_filename_component(aarch64_root "${aarch64_libc}/../.." REALPATH)

foreach(check "formats;96" "tables;8" "graphs;60" "recipes;24" "gemms;24")
    list(GET check 0 kind)
    list(GET check 1 count)
    add_test(NAME aarch64_${kind} COMMAND "${QEMU_AARCH64}" -L "${aarch64_root}"
        "${PROJECT_BINARY_DIR}/aarch64/fpjit-conform" ${kind} 0 ${count} aarch64)
    set_tests_properties(aarch64_${kind} PROPERTIES
        ENVIRONMENT "COMPILE_FOR=$<TARGET_FILE:fpjit-compile-for>;LINK_WITH=${AARCH64_CC}")
endforeach()
