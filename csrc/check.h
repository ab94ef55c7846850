// Refuses a bad shape or index before any kernel can see it.
#pragma once

#include <stdexcept>

namespace stretto {

inline void check(bool condition, const char* rule) {
  if (!condition) throw std::invalid_argument(rule);
}

}  // namespace stretto
