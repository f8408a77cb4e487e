# Run as a script: writes a digest of the library's source under ROOT into OUTPUT as a C string.
file(GLOB_RECURSE files RELATIVE "${ROOT}" "${ROOT}/src/*.[ch]" "${ROOT}/templates/*.cu"
    "${ROOT}/formats/*.fpir")
list(FILTER files EXCLUDE REGEX "^src/(cli|explore|files)/")
set(all "")
foreach(file IN LISTS files)
    file(SHA256 "${ROOT}/${file}" one)
    string(APPEND all "${one}")
endforeach()
string(SHA256 all "${all}")
string(SUBSTRING "${all}" 0 32 all)
file(WRITE "${OUTPUT}" "#include \"runtime/bundle.h\"\nconst char source_fingerprint[] = \"${all}\";\n")
