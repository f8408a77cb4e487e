add_library(fpjit_bench_common STATIC report.c tensors.c)
target_link_libraries(fpjit_bench_common PUBLIC fpjit_test_support)

add_executable(fpjit-bench main.c blas.c casts.c gemm.c gemm_rows.c ggml.c latency.c onednn.c
    product.c shapes.c traffic.c tuner.c written.c)
target_compile_definitions(fpjit-bench PRIVATE PICK4_PATH="${FPJIT_ROOT}/examples/pick4.fpir")
# The yardstick for casts must be as fast as this machine allows.
set_source_files_properties(traffic.c PROPERTIES COMPILE_OPTIONS -march=native)

file(GLOB gpu_sources CONFIGURE_DEPENDS gpu/*.c)
add_executable(fpjit-gpu-bench ${gpu_sources})

foreach(target fpjit-bench fpjit-gpu-bench)
    target_link_libraries(${target} PRIVATE fpjit_bench_common)
    add_dependencies(${target} fpjit-llvm)
endforeach()
