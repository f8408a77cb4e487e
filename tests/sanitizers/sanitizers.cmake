# Labels the tests that `./dev sanitize` runs, and makes any report of a sanitizer their failure.
add_executable(fpjit-planted sanitizers/planted.c)
target_link_libraries(fpjit-planted PRIVATE fpjit_options Threads::Threads PkgConfig::CRITERION)
if(NOT CMAKE_C_FLAGS MATCHES "-fsanitize=(address|thread)")
    return()
endif()
set(sanitizer ${CMAKE_MATCH_1})
target_compile_definitions(fpjit-tests PRIVATE SANITIZED)

if(sanitizer STREQUAL "thread")
    set(programs fpjit-tests fpjit-test-driver fpjit-test-nvrtc)
    set(chosen threads host cuda)
    set(planted race)
else()
    set(programs fpjit-tests fpjit-conform fpjit-files-tests fpjit-manual-tests fpjit-allocations
        fpjit-test-driver fpjit-test-nvrtc example-quantize example-gpu)
    get_property(chosen DIRECTORY PROPERTY TESTS)
    # These run Python, or programs that are not sanitized.
    list(FILTER chosen EXCLUDE REGEX
        "^(python.*|.*_scripts|install|compatibility|peers|manual|aarch64_.*|cuda_headers)$")
    set(planted leak use_after_free overflow)
endif()
add_custom_target(sanitized-${sanitizer} DEPENDS fpjit-planted ${programs})

# Criterion passes a test whose process reports only as it exits, so the output is searched too.
set(report "(ERROR|WARNING): [A-Za-z]+Sanitizer|runtime error:")
set_tests_properties(${chosen} PROPERTIES FAIL_REGULAR_EXPRESSION "${report}")
foreach(fault IN LISTS planted)
    add_test(NAME planted_${fault} COMMAND fpjit-planted --filter planted/${fault})
    set_tests_properties(planted_${fault} PROPERTIES PASS_REGULAR_EXPRESSION "${report}")
    list(APPEND chosen planted_${fault})
endforeach()

set_tests_properties(${chosen} PROPERTIES LABELS ${sanitizer})
# A small quarantine keeps the endurance suite's memory flat. LLVM is not instrumented, so its own
# atomics are invisible, and a child of many threads starts its workers again.
set_property(TEST ${chosen} APPEND PROPERTY ENVIRONMENT
    "ASAN_OPTIONS=quarantine_size_mb=64:malloc_context_size=8"
    "TSAN_OPTIONS=die_after_fork=0:ignore_noninstrumented_modules=1")
