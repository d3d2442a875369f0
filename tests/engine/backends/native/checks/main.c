/* Runs the checks that are named, or all. The first failure ends the program. */
#include "checks.h"

static const struct {
    const char *name;
    void (*run)(void);
} checks[] = {
    {"products", check_products}, {"best", check_best},         {"halves", check_halves},
    {"quantize", check_quantize}, {"checksum", check_checksum}, {"forests", check_forests},
    {"faults", check_faults},     {"adapter", check_adapter},   {"pool", check_pool},
    {"bf12", check_bf12},         {"sampling", check_sampling}, {"published", check_published},
};

int main(int count, char **names) {
    printf("%s\n", instruction_set());
    EACH (i, COUNT(checks)) {
        int wanted = count == 1;
        EACH (j, count - 1) wanted |= !strcmp(names[j + 1], checks[i].name);
        if (!wanted) continue;
        checks[i].run();
        release();
        printf("%s\n", checks[i].name);
    }
    return 0;
}
