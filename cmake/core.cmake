# The library's objects. The tests link them directly, and build them a second time for AArch64.
get_filename_component(FPJIT_ROOT "${CMAKE_CURRENT_LIST_DIR}" DIRECTORY)

set(CMAKE_C_STANDARD 11)
set(CMAKE_C_STANDARD_REQUIRED ON)
set(CMAKE_C_EXTENSIONS OFF)
set(CMAKE_C_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
# The LLVM module is found beside whatever holds the library, so all of it goes to one directory.
set(CMAKE_LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}")
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}")
set(CMAKE_BUILD_RPATH_USE_ORIGIN ON)

# Clang leaves a sanitizer's symbols to the program, and a parent project may have turned one on.
if(CMAKE_C_FLAGS MATCHES "-fsanitize=" OR NOT CMAKE_SOURCE_DIR STREQUAL PROJECT_SOURCE_DIR)
    set(no_undefined_symbols "")
else()
    set(no_undefined_symbols LINKER:-z,defs)
endif()

add_library(fpjit_options INTERFACE)
target_compile_definitions(fpjit_options INTERFACE _GNU_SOURCE)
target_include_directories(fpjit_options INTERFACE "${FPJIT_ROOT}/include" "${FPJIT_ROOT}/src")
# No contraction: the reference must round where it says it does. Assertions cost nothing that counts.
target_compile_options(fpjit_options INTERFACE
    -Wall -Wextra -Wconversion -Wshadow -Wformat=2 -Wno-format-truncation -Wno-missing-field-initializers -Wmissing-prototypes
    -ffp-contract=off -UNDEBUG)

find_package(Threads REQUIRED)
find_path(XXHASH_INCLUDE_DIR xxhash.h REQUIRED)

file(GLOB_RECURSE core_sources CONFIGURE_DEPENDS
    "${FPJIT_ROOT}/src/base/*.c" "${FPJIT_ROOT}/src/ir/*.c" "${FPJIT_ROOT}/src/reference/*.c"
    "${FPJIT_ROOT}/src/codegen/*.c" "${FPJIT_ROOT}/src/os/*.c" "${FPJIT_ROOT}/src/runtime/*.c"
    "${FPJIT_ROOT}/src/ops/*.c" "${FPJIT_ROOT}/src/tune/*.c")
file(GLOB embedded CONFIGURE_DEPENDS "${FPJIT_ROOT}/templates/*.cu" "${FPJIT_ROOT}/formats/*.fpir")
add_custom_command(OUTPUT embedded.c DEPENDS ${embedded} "${FPJIT_ROOT}/cmake/embed.cmake"
    COMMAND "${CMAKE_COMMAND}" "-DROOT=${FPJIT_ROOT}" -DOUTPUT=embedded.c -P "${FPJIT_ROOT}/cmake/embed.cmake")
file(GLOB_RECURSE core_headers CONFIGURE_DEPENDS "${FPJIT_ROOT}/src/*.h")
add_custom_command(OUTPUT fingerprint.c DEPENDS ${core_sources} ${core_headers} ${embedded}
    COMMAND "${CMAKE_COMMAND}" "-DROOT=${FPJIT_ROOT}" -DOUTPUT=fingerprint.c -P "${FPJIT_ROOT}/cmake/fingerprint.cmake")
add_library(fpjit_core OBJECT ${core_sources} embedded.c fingerprint.c)
target_include_directories(fpjit_core SYSTEM PRIVATE "${XXHASH_INCLUDE_DIR}")
target_link_libraries(fpjit_core PUBLIC fpjit_options Threads::Threads ${CMAKE_DL_LIBS} m)
# Paired into vectors, the two halves of an extent stall on their own stores, and slow a small launch.
target_compile_options(fpjit_core PRIVATE -fno-tree-slp-vectorize)
# The library ships with exported kernels, so what runs once for each of those is built for size.
set(cold_sources ${core_sources})
list(FILTER cold_sources INCLUDE REGEX "/src/(ir|codegen|tune)/")
list(FILTER cold_sources EXCLUDE REGEX "/(spec|spec_parts|graph|graph_shapes|frames|passes|summation)[.]c$")
set_property(SOURCE ${cold_sources} APPEND PROPERTY COMPILE_OPTIONS $<$<CONFIG:Release>:-Os>)
