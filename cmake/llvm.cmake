# libfpjit-llvm.so: LLVM linked statically, with every symbol but one hidden.
find_program(LLVM_CONFIG
    NAMES llvm-config-19 llvm-config-20 llvm-config-21 llvm-config-22 llvm-config REQUIRED)

function(llvm_config result)
    execute_process(COMMAND "${LLVM_CONFIG}" ${ARGN} OUTPUT_VARIABLE printed
        OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
    separate_arguments(printed UNIX_COMMAND "${printed}")
    set(${result} "${printed}" PARENT_SCOPE)
endfunction()

llvm_config(llvm_version --version)
if(llvm_version VERSION_LESS 19)
    message(FATAL_ERROR "fpjit needs LLVM 19 or newer, but ${LLVM_CONFIG} is ${llvm_version}. "
        "Install one, and name it with -DLLVM_CONFIG=PATH.")
endif()
set_property(SOURCE "${FPJIT_ROOT}/src/os/process.c"
    PROPERTY COMPILE_DEFINITIONS FPJIT_LLVM_VERSION="${llvm_version}")
llvm_config(llvm_includes --includedir)
llvm_config(llvm_programs --bindir)
llvm_config(llvm_archives --link-static --libfiles passes irreader x86codegen aarch64codegen)

# Archives come first, so that a wheel needs nothing but the C library.
find_library(FPJIT_ZLIB NAMES libz.a z REQUIRED)
find_library(FPJIT_ZSTD NAMES libzstd.a zstd REQUIRED)

set(llvm_exports "${FPJIT_ROOT}/src/llvm/exports.map")
add_library(fpjit-llvm MODULE "${FPJIT_ROOT}/src/llvm/module.c")
set_target_properties(fpjit-llvm PROPERTIES LINKER_LANGUAGE CXX LINK_DEPENDS "${llvm_exports}")
target_include_directories(fpjit-llvm SYSTEM PRIVATE "${llvm_includes}")
target_link_libraries(fpjit-llvm PRIVATE
    fpjit_options ${llvm_archives} "${FPJIT_ZLIB}" "${FPJIT_ZSTD}" Threads::Threads ${CMAKE_DL_LIBS})
target_link_options(fpjit-llvm PRIVATE -static-libstdc++ -static-libgcc
    "LINKER:--version-script=${llvm_exports}" LINKER:--exclude-libs,ALL LINKER:--gc-sections
    ${no_undefined_symbols} LINKER:--strip-all)
# lld links it in a second, where GNU ld takes ten or more.
if(EXISTS "${llvm_programs}/ld.lld")
    target_link_options(fpjit-llvm PRIVATE "-B${llvm_programs}" -fuse-ld=lld)
endif()
