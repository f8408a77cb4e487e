#include "os/library.h"

#include <dlfcn.h>
#include <glob.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>

void *library_open(const char *path)
{
    return dlopen(path, RTLD_NOW | RTLD_LOCAL);
}

void *library_symbol(void *library, const char *name)
{
    return dlsym(library, name);
}

const char *library_failure(void)
{
    return dlerror();
}

const char *library_path(const void *address)
{
    Dl_info where;
    return dladdr(address, &where) ? where.dli_fname : NULL;
}

bool library_search(const char *root, const char *pattern,
                    bool (*take)(const char *path, void *argument), void *argument)
{
    char whole[2 * PATH_MAX];
    size_t length = 0;
    for (; root && *root && length < PATH_MAX; root++) {
        if (strchr("*?[\\", *root))
            whole[length++] = '\\';
        whole[length++] = *root;
    }
    snprintf(whole + length, sizeof whole - length, "/%s", pattern);
    glob_t files = {0};
    bool is_taken = false;
    if (length > 0 && glob(whole, 0, NULL, &files) == 0)
        for (size_t i = files.gl_pathc; i > 0 && !is_taken; i--)
            is_taken = take(files.gl_pathv[i - 1], argument);
    globfree(&files);
    return is_taken;
}
