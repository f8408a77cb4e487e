# What is installed: in a wheel, or under a prefix with a CMake package and pkg-config files.
include(GNUInstallDirs)
include(CMakePackageConfigHelpers)

set(libraries fpjit)
set(programs)
set(compiler)
if(FPJIT_BUILD_COMPILER)
    set(compiler fpjit-llvm)
endif()
if(FPJIT_BUILD_CLI)
    list(APPEND libraries fpjit-files)
    set(programs fpjit-cli)
endif()

# The notices of the code that is linked in come from the system's own packages.
function(install_notices destination)
    install(FILES "${FPJIT_ROOT}/LICENSE" "${FPJIT_ROOT}/NOTICE" DESTINATION "${destination}")
    string(REGEX MATCH "^[0-9]+" llvm_major "${llvm_version}")
    set(packages xxhash libxxhash-dev jansson libjansson-dev pcre2 libpcre2-dev)
    if(FPJIT_BUILD_COMPILER)
        list(APPEND packages llvm llvm-${llvm_major} zlib zlib1g-dev zstd libzstd-dev)
    endif()
    while(packages)
        list(POP_FRONT packages name package)
        string(TOUPPER "FPJIT_NOTICE_${name}" setting)
        find_file(${setting} NAMES copyright LICENSE LICENSE.TXT NO_DEFAULT_PATH
            PATHS /usr/share/doc/${package} /usr/share/licenses/${name}
            DOC "The licence of the ${name} that is linked in")
        if(${setting})
            file(REAL_PATH "${${setting}}" notice)
            install(FILES "${notice}" DESTINATION "${destination}/third-party" RENAME ${name}.txt)
        else()
            message(WARNING "The licence of ${name} was not found. Before you pass these binaries on, "
                "name its file with -D${setting}=FILE.")
        endif()
    endwhile()
endfunction()

# A wheel holds the libraries, the command and the headers, from which the package makes its bindings.
if(SKBUILD)
    set_target_properties(${libraries} ${programs} PROPERTIES INSTALL_RPATH $ORIGIN)
    install(TARGETS ${libraries} ${programs} ${compiler} DESTINATION fpjit)
    install(DIRECTORY "${FPJIT_ROOT}/include" DESTINATION fpjit)
    configure_file("${FPJIT_ROOT}/packaging/fpjit.in" script/fpjit @ONLY)
    install(PROGRAMS "${PROJECT_BINARY_DIR}/script/fpjit" DESTINATION "${SKBUILD_SCRIPTS_DIR}")
    install_notices("${SKBUILD_METADATA_DIR}/licenses")
    return()
endif()

# The interface only grows, so the soname stays. A wheel cannot hold the links that this makes.
set_target_properties(${libraries} PROPERTIES VERSION ${PROJECT_VERSION} SOVERSION 0
    INSTALL_RPATH $ORIGIN)
if(NOT FPJIT_INSTALL)
    return()
endif()

file(RELATIVE_PATH from_programs "${CMAKE_INSTALL_FULL_BINDIR}" "${CMAKE_INSTALL_FULL_LIBDIR}")
set_property(TARGET ${programs} PROPERTY INSTALL_RPATH "$ORIGIN/${from_programs}")
install(TARGETS ${libraries} ${programs} EXPORT fpjit INCLUDES DESTINATION "${CMAKE_INSTALL_INCLUDEDIR}")
install(TARGETS ${compiler} DESTINATION "${CMAKE_INSTALL_LIBDIR}")
install(DIRECTORY "${FPJIT_ROOT}/include/" TYPE INCLUDE)
install_notices("${CMAKE_INSTALL_DOCDIR}")

set(package_directory "${CMAKE_INSTALL_LIBDIR}/cmake/fpjit")
install(EXPORT fpjit NAMESPACE fpjit:: FILE fpjit-config.cmake DESTINATION "${package_directory}")
write_basic_package_version_file(fpjit-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(FILES "${PROJECT_BINARY_DIR}/fpjit-config-version.cmake" DESTINATION "${package_directory}")

# Their paths start from the file itself, so that the prefix may be chosen or moved later.
file(RELATIVE_PATH to_headers "${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig" "${CMAKE_INSTALL_FULL_INCLUDEDIR}")
set(needed "")
foreach(library IN LISTS libraries)
    configure_file("${FPJIT_ROOT}/cmake/library.pc.in" ${library}.pc @ONLY)
    install(FILES "${PROJECT_BINARY_DIR}/${library}.pc" DESTINATION "${CMAKE_INSTALL_LIBDIR}/pkgconfig")
    set(needed ${library})
endforeach()
