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

function(add_qemu_test target kind first count)
    if(DEFINED ENV{FPJIT_TEST_SAMPLE})
        math(EXPR count "${count} / 2")
    endif()
    string(REPLACE "-" "_" name "${target}_${kind}")
    add_test(NAME ${name} COMMAND "${QEMU_AARCH64}" -L "${aarch64_root}"
        "${PROJECT_BINARY_DIR}/aarch64/fpjit-conform" ${kind} ${first} ${count} ${target})
    set_tests_properties(${name} PROPERTIES LABELS slow
        ENVIRONMENT "COMPILE_FOR=$<TARGET_FILE:fpjit-compile-for>")
endfunction()

add_qemu_test(aarch64 formats 0 96)
add_qemu_test(aarch64 tables 0 8)
add_qemu_test(aarch64 graphs 0 60)
add_qemu_test(aarch64 recipes 0 24)
add_qemu_test(aarch64 gemms 0 24)
add_qemu_test(aarch64 accumulators 0 12)
add_qemu_test(aarch64 schedules 0 16)
add_qemu_test(aarch64-dot accumulators 12 6)
add_qemu_test(aarch64-dot schedules 0 32)
