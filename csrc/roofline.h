// Measures the limits that a machine puts on inference.
#pragma once

#include "device.h"

namespace stretto {

double read_bytes_per_s(Device&, size_t bytes);
double int8_macs_per_s(Device&);
double float_macs_per_s(Device&);

}  // namespace stretto
