# File formats and sweeps: libfpjit-files.so for other programs, and the same objects for the command line.
pkg_check_modules(JANSSON REQUIRED IMPORTED_TARGET jansson)

file(GLOB file_sources CONFIGURE_DEPENDS "${FPJIT_ROOT}/src/files/*.c")
add_library(fpjit_files OBJECT ${file_sources} "${FPJIT_ROOT}/src/base/error.c")
target_link_libraries(fpjit_files PUBLIC fpjit fpjit_options m)
target_include_directories(fpjit_files SYSTEM PUBLIC ${JANSSON_INCLUDE_DIRS})

file(GLOB explore_sources CONFIGURE_DEPENDS "${FPJIT_ROOT}/src/explore/*.c")
add_library(fpjit_explore OBJECT ${explore_sources})
target_link_libraries(fpjit_explore PUBLIC fpjit_files)

file(GLOB file_api_sources CONFIGURE_DEPENDS "${FPJIT_ROOT}/src/files/api/*.c")
add_library(fpjit-files SHARED ${file_api_sources})
target_link_libraries(fpjit-files PUBLIC fpjit PRIVATE fpjit_files fpjit_explore)
set_target_properties(fpjit-files PROPERTIES EXPORT_NAME files)
add_library(fpjit::files ALIAS fpjit-files)
target_link_options(fpjit-files PRIVATE ${no_undefined_symbols} LINKER:--exclude-libs,ALL)

# With Jansson inside them, the library and the command need nothing that a wheel lacks.
option(FPJIT_STATIC_JANSSON "Link Jansson statically, if there is an archive of it" ON)
find_library(JANSSON_ARCHIVE libjansson.a HINTS ${JANSSON_LIBRARY_DIRS})
if(FPJIT_STATIC_JANSSON AND JANSSON_ARCHIVE)
    set(jansson_library "${JANSSON_ARCHIVE}")
    target_compile_definitions(fpjit_files PRIVATE FPJIT_OWNS_JANSSON)
    target_link_options(fpjit-files PRIVATE LINKER:--wrap=stdin)
else()
    set(jansson_library PkgConfig::JANSSON)
endif()
target_link_libraries(fpjit_files PUBLIC ${jansson_library})
