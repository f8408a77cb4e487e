include(conform.cmake)
