// Measures the two limits that a machine puts on inference.
#pragma once

#include "device.h"

namespace stretto {

double read_bytes_per_s(Device&, size_t bytes);
double float_macs_per_s(Device&);

}  // namespace stretto
