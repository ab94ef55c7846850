#include "os.h"

#include <cstdint>
#include <new>
#include <utility>

#include "layout.h"

#ifdef _WIN32
#include <windows.h>
#else
#include <sys/mman.h>
#include <unistd.h>
#endif
#if defined(__APPLE__)
#include <sys/sysctl.h>
#elif defined(__linux__) && defined(__aarch64__)
#include <asm/hwcap.h>
#include <sys/auxv.h>
#elif defined(__linux__)
#include <sys/syscall.h>
#endif

namespace stretto {
namespace {

// Streaming weights through small pages costs a page walk every few hundred nanoseconds.
constexpr size_t kHugePage = 2 << 20;

#ifdef _WIN32
void* map(size_t bytes) {
  return VirtualAlloc(nullptr, bytes, MEM_RESERVE | MEM_COMMIT, PAGE_READWRITE);
}
void unmap(void* mapping, size_t) { VirtualFree(mapping, 0, MEM_RELEASE); }
void drop(char* data, size_t bytes) { VirtualAlloc(data, bytes, MEM_RESET, PAGE_READWRITE); }
size_t page_bytes() { return 4096; }
#else
void* map(size_t bytes) {
  void* mapping = mmap(nullptr, bytes, PROT_READ | PROT_WRITE,
                       MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  return mapping == MAP_FAILED ? nullptr : mapping;
}
void unmap(void* mapping, size_t bytes) { munmap(mapping, bytes); }
void drop(char* data, size_t bytes) {
#ifdef __APPLE__
  madvise(data, bytes, MADV_FREE);
#else
  madvise(data, bytes, MADV_DONTNEED);
#endif
}
size_t page_bytes() { return sysconf(_SC_PAGESIZE); }
#endif

void use_huge_pages([[maybe_unused]] char* data, [[maybe_unused]] size_t bytes,
                    [[maybe_unused]] bool use) {
#ifdef MADV_HUGEPAGE
  madvise(data, bytes, use ? MADV_HUGEPAGE : MADV_NOHUGEPAGE);
#endif
}

}  // namespace

Region::Region(size_t bytes) : size_(bytes) {
  if (bytes > SIZE_MAX / 2 || !(mapping_ = map(bytes + kHugePage))) throw std::bad_alloc();
  data_ = reinterpret_cast<char*>(round_up<uintptr_t>(uintptr_t(mapping_), kHugePage));
  use_huge_pages(data_, size_, true);
}

Region::~Region() {
  if (mapping_) unmap(mapping_, size_ + kHugePage);
}

void Region::discard(size_t offset, size_t bytes) {
  const size_t page = page_bytes();
  const size_t start = round_up(offset, page), end = (offset + bytes) / page * page;
  if (start >= end) return;
  use_huge_pages(data_, size_, false);  // or the system would fill the hole again to make one
  drop(data_ + start, end - start);
}

void Region::swap(Region& other) noexcept {
  std::swap(mapping_, other.mapping_);
  std::swap(data_, other.data_);
  std::swap(size_, other.size_);
}

void release_file_pages(const void* data, size_t bytes) {
  const uintptr_t page = page_bytes();
  const uintptr_t start = round_up(uintptr_t(data), page),
                  end = (uintptr_t(data) + bytes) / page * page;
  if (start >= end) return;
#ifdef _WIN32
  VirtualUnlock(reinterpret_cast<void*>(start), end - start);  // its effect on unlocked pages
#else
  madvise(reinterpret_cast<void*>(start), end - start, MADV_DONTNEED);
#endif
}

bool has_arm_dot_product() {
#if defined(__APPLE__)
  int present = 0;
  size_t size = sizeof present;
  return sysctlbyname("hw.optional.arm.FEAT_DotProd", &present, &size, nullptr, 0) == 0 && present;
#elif defined(_WIN32) && defined(PF_ARM_V82_DP_INSTRUCTIONS_AVAILABLE)
  return IsProcessorFeaturePresent(PF_ARM_V82_DP_INSTRUCTIONS_AVAILABLE);
#elif defined(__linux__) && defined(__aarch64__)
  return getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
#else
  return false;
#endif
}

bool may_use_amx() {
#if defined(__linux__) && defined(__x86_64__)
  constexpr int kRequestPermission = 0x1023, kTileData = 18;  // which older headers do not name
  return syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
#else
  return false;
#endif
}

}  // namespace stretto
