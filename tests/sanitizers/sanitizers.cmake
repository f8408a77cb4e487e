# Labels the tests that `./dev sanitize` runs, and makes any report of a sanitizer their failure.
add_executable(fpjit-planted sanitizers/planted.c)
target_link_libraries(fpjit-planted PRIVATE fpjit_options PkgConfig::CRITERION)
add_executable(fpjit-planted-race sanitizers/planted_race.c)
target_link_libraries(fpjit-planted-race PRIVATE fpjit_options Threads::Threads)
if(NOT CMAKE_C_FLAGS MATCHES "-fsanitize=(address|thread)")
    return()
endif()
set(sanitizer ${CMAKE_MATCH_1})
target_compile_definitions(fpjit-tests PRIVATE SANITIZED)

set(leak_report "ERROR: LeakSanitizer")
set(address_report "ERROR: AddressSanitizer")
set(undefined_report "runtime error:")
set(thread_report "WARNING: ThreadSanitizer")

function(add_planted_test fault report)
    add_test(NAME planted_${fault} COMMAND ${ARGN})
    set_tests_properties(planted_${fault} PROPERTIES LABELS ${sanitizer} PASS_REGULAR_EXPRESSION "${report}")
endfunction()

set(programs fpjit-threads fpjit-test-driver fpjit-test-nvrtc)
if(sanitizer STREQUAL "thread")
    list(APPEND programs fpjit-planted-race)
    set(chosen threads cuda_threads)
    add_planted_test(race "${thread_report}: data race" fpjit-planted-race)
else()
    list(APPEND programs fpjit-planted fpjit-tests fpjit-conform fpjit-files-tests fpjit-manual-tests
        fpjit-allocations example-quantize example-gpu)
    get_property(chosen DIRECTORY PROPERTY TESTS)
    # These run Python, or programs that are not sanitized.
    list(FILTER chosen EXCLUDE REGEX
        "^(python.*|.*_scripts|install|compatibility|peers|manual|aarch64_.*|cuda_headers)$")
    # Every test runs, but the slow ones are not repeated for each target.
    list(FILTER chosen EXCLUDE REGEX "_sm_|^cuda_other_formats$")
    foreach(suite conformance cases fusion gemm shapes recipes stochastic accumulators recorded
            integers narrow batches schedules)
        list(REMOVE_ITEM chosen cuda_${suite})
    endforeach()
    string(REPLACE "x86_64" "x86-64-v3" usual_target "${CMAKE_SYSTEM_PROCESSOR}")
    set_property(TEST conformance APPEND PROPERTY ENVIRONMENT FPJIT_TEST_CPU=${usual_target})
    add_planted_test(leak "${leak_report}" fpjit-planted --filter planted/leak)
    add_planted_test(use_after_free "${address_report}: heap-use" fpjit-planted --filter planted/use*)
    add_planted_test(overflow "${undefined_report} signed" fpjit-planted --filter planted/overflow)
endif()
add_custom_target(sanitized-${sanitizer} DEPENDS ${programs})

# Criterion passes a test whose process reports only as it exits, so the output is searched too.
set_tests_properties(${chosen} PROPERTIES LABELS ${sanitizer} FAIL_REGULAR_EXPRESSION
    "${leak_report};${address_report};${undefined_report};${thread_report}")
# A small quarantine keeps the endurance suite's memory flat.
set_property(TEST ${chosen} APPEND PROPERTY ENVIRONMENT
    "ASAN_OPTIONS=quarantine_size_mb=64:malloc_context_size=8")
