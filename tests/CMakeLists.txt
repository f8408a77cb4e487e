include(conform.cmake)
add_dependencies(fpjit-conform fpjit-llvm)

pkg_check_modules(CRITERION REQUIRED IMPORTED_TARGET criterion)
file(GLOB test_sources CONFIGURE_DEPENDS test_*.c)
add_executable(fpjit-tests harness.c ${test_sources})
target_link_libraries(fpjit-tests PRIVATE fpjit_test_support PkgConfig::CRITERION)
add_dependencies(fpjit-tests fpjit-llvm)

foreach(source IN LISTS test_sources)
    get_filename_component(suite "${source}" NAME_WE)
    string(REPLACE "test_" "" suite "${suite}")
    add_test(NAME ${suite} COMMAND fpjit-tests --filter "${suite}/*")
endforeach()

# The command line is tested from Python, where NumPy and the safetensors library check its files.
set(FPJIT_TEST_PYTHON python3 CACHE STRING "A Python that has the packages in tests/requirements.txt")
add_test(NAME cli COMMAND "${FPJIT_TEST_PYTHON}" -B -m pytest -q -p no:cacheprovider "${CMAKE_CURRENT_SOURCE_DIR}/cli")
set_tests_properties(cli PROPERTIES ENVIRONMENT "FPJIT_BUILD=${PROJECT_BINARY_DIR}")

if(NOT CMAKE_SYSTEM_PROCESSOR STREQUAL "aarch64")
    include(aarch64/emulated.cmake)
endif()

add_executable(fpjit-example "${FPJIT_ROOT}/examples/quantize.c")
target_link_libraries(fpjit-example PRIVATE fpjit)
add_test(NAME example COMMAND fpjit-example)
set_tests_properties(example PROPERTIES PASS_REGULAR_EXPRESSION "^0.90625 -4\n$"
    ENVIRONMENT "FPJIT_CACHE_DIR=${PROJECT_BINARY_DIR}/example-cache")
