# Both libraries' objects in one program, where the linker can divert their allocations.
add_executable(fpjit-allocations faults/allocations.c faults/core_job.c faults/files_jobs.c
    $<TARGET_OBJECTS:fpjit_explore> $<TARGET_OBJECTS:fpjit-files>
    "$<FILTER:$<TARGET_OBJECTS:fpjit_files>,EXCLUDE,base/error>")
target_link_libraries(fpjit-allocations PRIVATE fpjit_core ${file_libraries})
add_dependencies(fpjit-allocations fpjit-llvm)
foreach(function malloc calloc realloc strdup strndup posix_memalign asprintf realpath scandir fopen
        fdopen fopencookie free)
    target_link_options(fpjit-allocations PRIVATE LINKER:--wrap=${function})
endforeach()

foreach(job core files sweep)
    set(directory "${PROJECT_BINARY_DIR}/allocations/${job}")
    file(MAKE_DIRECTORY "${directory}")
    add_test(NAME allocations_${job} COMMAND fpjit-allocations ${job} WORKING_DIRECTORY "${directory}")
endforeach()
