set(FPJIT_TEST_PYTHON python3 CACHE STRING "A Python that has the packages in tests/requirements.txt")

include(conform.cmake)
add_dependencies(fpjit-conform fpjit-llvm)
include(gpu/emulator.cmake)

pkg_check_modules(CRITERION REQUIRED IMPORTED_TARGET criterion)
# Each file is a suite, in a folder that mirrors src.
set(test_patterns ir reference codegen os runtime ops tune)
list(TRANSFORM test_patterns APPEND /test_*.c)
file(GLOB_RECURSE test_sources CONFIGURE_DEPENDS ${test_patterns})
add_executable(fpjit-tests harness.c products.c recording.c gpu/rig.c gpu/more_driver.c ${test_sources})
target_link_libraries(fpjit-tests PRIVATE fpjit_test_support PkgConfig::CRITERION)
add_dependencies(fpjit-tests fpjit-llvm)

set(suites_for_both conformance cases fusion gemm shapes recipes cast_options scaling training stochastic
    accumulators recorded integers narrow batches schedules tuner prepack measure encoders windows)
set(suites_for_cuda mma cuda driver emulator instructions probes)
foreach(source IN LISTS test_sources)
    get_filename_component(suite "${source}" NAME_WE)
    string(REPLACE "test_" "" suite "${suite}")
    set(command fpjit-tests --filter "${suite}/*")
    if(suite IN_LIST suites_for_cuda)
        add_emulated_test(${suite} 90,80 ${command})
    else()
        add_test(NAME ${suite} COMMAND ${command})
    endif()
    if(suite IN_LIST suites_for_both)
        add_emulated_test(cuda_${suite} 90 ${command})
    endif()
endforeach()
set_tests_properties(recorded PROPERTIES ENVIRONMENT "FPJIT_TEST_DATA=${FPJIT_ROOT}/../shared/data")
set(disassembler "TEST_NVDISASM=${python_root}/lib/python3*/site-packages/nvidia/cu*/bin/nvdisasm")
set_tests_properties(assembly cubins PROPERTIES ENVIRONMENT "FPJIT_NVRTC=${FPJIT_TEST_NVRTC};${disassembler}")

# The other architectures have other conversions, other tiles, or another compiler behind NVRTC.
add_emulated_test(cuda_other_formats 75,120
    fpjit-tests --filter "conformance/@(famous_formats|borrowed_conversions_?)")
foreach(gpu 80 120)
    add_emulated_test(mma_sm_${gpu} ${gpu} fpjit-conform mma ${gpu}0 5 cuda)
endforeach()
foreach(gpu 75 80 89 100 120)
    math(EXPR first "1000 + 20 * ${gpu}")
    add_emulated_test(cuda_sm_${gpu} ${gpu} fpjit-conform graphs ${first} 16 cuda)
endforeach()
add_emulated_test(cuda_sm_120_recipes 120 fpjit-conform recipes 1000 12 cuda)

add_executable(fpjit-threads os/threads.c)
target_link_libraries(fpjit-threads PRIVATE fpjit_test_support)
add_dependencies(fpjit-threads fpjit-llvm)
add_test(NAME threads COMMAND fpjit-threads cpu "${PROJECT_BINARY_DIR}/threads-cpu")
add_emulated_test(cuda_threads 90 fpjit-threads cuda "${PROJECT_BINARY_DIR}/threads-cuda")

# The command line is tested from Python, where NumPy and the safetensors library check its files.
foreach(suite cli gpu lint)
    add_test(NAME ${suite}_scripts COMMAND "${FPJIT_TEST_PYTHON}" -B -m pytest -q -p no:cacheprovider
        "${CMAKE_CURRENT_SOURCE_DIR}/${suite}")
    set_tests_properties(${suite}_scripts PROPERTIES ENVIRONMENT "FPJIT_BUILD=${PROJECT_BINARY_DIR};${disassembler};${emulated}")
endforeach()
include(python/python.cmake)

add_executable(fpjit-files-tests files/test_files.c files/test_layouts.c files/test_sweep.c)
target_link_libraries(fpjit-files-tests PRIVATE fpjit-files fpjit_options PkgConfig::CRITERION)
add_test(NAME files COMMAND fpjit-files-tests)

if(NOT CMAKE_SYSTEM_PROCESSOR STREQUAL "aarch64")
    include(aarch64/emulated.cmake)
endif()

include(faults/faults.cmake)
include(manual/manual.cmake)

add_test(NAME example COMMAND example-quantize)
add_emulated_test(cuda_example 90 example-gpu)
set_tests_properties(example cuda_example PROPERTIES PASS_REGULAR_EXPRESSION "^0.90625 -4\n$")
set_property(TEST example cuda_example APPEND PROPERTY
    ENVIRONMENT "FPJIT_CACHE_DIR=${PROJECT_BINARY_DIR}/example-cache")

# `./dev test` leaves these and the emulated ones to `./dev test-slow`.
set_tests_properties(assembly conformance cubins gpu_scripts install peers PROPERTIES LABELS slow)
# The longest start first, so that no core waits at the end.
set_tests_properties(conformance cuda_conformance mma gpu_scripts peers python python_torch PROPERTIES COST 100)
set_tests_properties(cli_scripts install manual python_rank python_torch_oldest PROPERTIES COST 50)

include(sanitizers/sanitizers.cmake)
