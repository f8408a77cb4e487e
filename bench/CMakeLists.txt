file(GLOB bench_sources CONFIGURE_DEPENDS *.c)
add_executable(fpjit-bench ${bench_sources})
target_link_libraries(fpjit-bench PRIVATE fpjit_test_support)
add_dependencies(fpjit-bench fpjit-llvm)
# The yardstick for casts must be as fast as this machine allows.
set_source_files_properties(traffic.c PROPERTIES COMPILE_OPTIONS -march=native)
