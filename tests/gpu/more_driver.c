#include "gpu/more_driver.h"

#include <stdio.h>
#include <stdlib.h>

static void find_function(const cuda_driver *driver, const char *name, void **place)
{
    int found = 0;
    if (driver->find(name, place, DRIVER_INTERFACE, CU_GET_PROC_ADDRESS_LEGACY_STREAM, &found) ==
            CUDA_SUCCESS &&
        *place)
        return;
    fprintf(stderr, "the driver lacks %s\n", name);
    abort();
}

more_driver must_find_more(const cuda_driver *driver)
{
    more_driver more;
#define AS_SEARCH(name, ...) find_function(driver, #name, (void **)&more.name);
    MORE_DRIVER_FUNCTIONS(AS_SEARCH)
    return more;
}
