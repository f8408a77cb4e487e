# The part of the tests that needs no Criterion, for the host and for AArch64.
file(GLOB support_sources CONFIGURE_DEPENDS "${FPJIT_ROOT}/tests/support/*.c")
add_library(fpjit_test_support STATIC ${support_sources})
target_include_directories(fpjit_test_support PUBLIC "${FPJIT_ROOT}/tests")
target_link_libraries(fpjit_test_support PUBLIC fpjit_core)

add_executable(fpjit-conform "${FPJIT_ROOT}/tests/conform.c")
target_link_libraries(fpjit-conform PRIVATE fpjit_test_support)
