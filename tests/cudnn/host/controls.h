// Named numbers that tests set (faults) and read (counts of calls).
#pragma once

#include <cstdint>

extern "C" {
void stand_in_set(const char* name, int64_t value);
int64_t stand_in_get(const char* name);
void stand_in_count(const char* name);
}
