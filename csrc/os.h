// Every call to the operating system, for Linux, macOS and Windows.
#pragma once

#include <cstddef>

namespace stretto {

// Address space, which takes memory only where it is written. It starts as zeros.
class Region {
 public:
  Region() = default;
  explicit Region(size_t bytes);
  Region(Region&& other) noexcept { swap(other); }
  Region& operator=(Region&& other) noexcept {
    swap(other);
    return *this;
  }
  ~Region();

  char* data() const { return data_; }
  size_t size() const { return size_; }

  // Gives back the whole pages in this range. Their contents become undefined.
  void discard(size_t offset, size_t bytes);

  // Makes sure of this size. Growing loses the contents.
  char* at_least(size_t bytes) {
    if (bytes > size_) *this = Region(2 * bytes);
    return data_;
  }

 private:
  void swap(Region& other) noexcept;

  void* mapping_ = nullptr;
  char* data_ = nullptr;
  size_t size_ = 0;
};

// For a read-only mapping of a file: its pages stop counting as this process's, until read again.
void release_file_pages(const void* data, size_t bytes);

// Arm processors cannot be asked directly.
bool has_arm_dot_product();

// Asks the system to save AMX's registers for this process, which Linux does only on request.
bool may_use_amx();

}  // namespace stretto
