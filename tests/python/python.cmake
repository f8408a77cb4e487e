# The package is imported from the source tree, and finds its libraries through FPJIT_BUILD.
set(python_environment "FPJIT_BUILD=${PROJECT_BINARY_DIR}" "PYTHONPATH=${FPJIT_ROOT}/python"
    "HYPOTHESIS_STORAGE_DIRECTORY=${PROJECT_BINARY_DIR}/hypothesis" ${emulated} "TEST_DRIVER_GPUS=90,80")

function(add_python_test name)
    add_test(NAME ${name} COMMAND "${FPJIT_TEST_PYTHON}" -B -m pytest -q -p no:cacheprovider ${ARGN}
        WORKING_DIRECTORY "${FPJIT_ROOT}")
    set_tests_properties(${name} PROPERTIES ENVIRONMENT "${python_environment}")
endfunction()

add_python_test(python tests/python --ignore-glob "*/test_torch_*.py" --ignore tests/python/test_rank.py)
add_python_test(python_rank tests/python/test_rank.py)
set_tests_properties(python_rank PROPERTIES LABELS slow)
file(GLOB torch_tests CONFIGURE_DEPENDS "${FPJIT_ROOT}/tests/python/test_torch_*.py")
add_python_test(python_torch ${torch_tests})
list(FILTER torch_tests INCLUDE REGEX "_(compile|layers|packed|pretrained|uses)\\.py")
add_python_test(python_torch_oldest ${torch_tests} tests/python/oldest_torch_check.py
    -k "not checkpointing_inside_a_compiled and not without_fpjit")
set_tests_properties(python_torch_oldest PROPERTIES LABELS slow ENVIRONMENT
    "FPJIT_BUILD=${PROJECT_BINARY_DIR};PYTHONPATH=${PROJECT_BINARY_DIR}/torch-oldest:${FPJIT_ROOT}/python")
add_python_test(install tests/install)
add_python_test(compatibility tests/compatibility)
add_python_test(peers tests/peers)
set_property(TEST peers APPEND PROPERTY
    ENVIRONMENT "PYTHONPATH=${FPJIT_ROOT}/python:${PROJECT_BINARY_DIR}/witnesses")
