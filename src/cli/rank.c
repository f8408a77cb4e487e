/* fpjit rank runs a model, so it lives in the Python package. */
#include "cli/cli.h"

#include <errno.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

const command rank_command = {"rank", "MODEL", "rank formats by a model's own predictions"};

#define ADVICE "install it with: pip install 'fpjit[models]'"

/* This program lies inside the package, or in a checkout's build, or apart from both. The current
 * directory must not hide a module. */
static const char launcher[] =
    "import importlib.util, os, runpy, sys\n"
    "here = os.path.dirname(sys.argv.pop(1))\n"
    "roots = os.path.dirname(here), os.path.join(here, '..', 'python')\n"
    "sys.path = [root for root in roots if os.path.isfile(root + '/fpjit/_c.py')] + "
    "[path for path in sys.path if path]\n"
    "for name in 'fpjit', 'numpy', 'torch', 'transformers', 'matplotlib':\n"
    "    if not importlib.util.find_spec(name):\n"
    "        sys.exit(f\"fpjit: rank needs {name}, which {sys.executable} lacks; " ADVICE "\")\n"
    "runpy.run_module('fpjit.models', run_name='__main__')\n";

void rank_in_python(int count, char **words)
{
    enum { OWN_WORDS = 4 };
    char self[PATH_MAX] = "", *python = getenv("FPJIT_PYTHON");
    char **all = (char **)calloc((size_t)count + OWN_WORDS + 1, sizeof(char *));
    if (!python || !*python)
        python = "python3";
    if (all && realpath("/proc/self/exe", self)) {
        memcpy((void *)all, (void *)(char *[]){python, "-c", (char *)launcher, self},
               OWN_WORDS * sizeof(char *));
        memcpy((void *)(all + OWN_WORDS), (void *)words, (size_t)count * sizeof(char *));
        execvp(python, all);
    }
    print_note("rank cannot run %s: %s. It needs Python and an extra; " ADVICE, python,
               strerror(errno));
    free((void *)all);
}
