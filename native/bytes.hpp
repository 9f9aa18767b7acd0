// Little-endian words at any alignment.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>

#if defined(__BYTE_ORDER__) && __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "Weightsmith needs a little-endian machine"
#endif

namespace weightsmith {
// Internal linkage, here and in kernels/: a shared copy could be the one compiled for another processor.
namespace {

template <class T>
T load(const uint8_t* data, size_t index = 0) {
  T value;
  std::memcpy(&value, data + index * sizeof(T), sizeof(T));
  return value;
}

template <class T>
void store(uint8_t* data, size_t index, T value) {
  std::memcpy(data + index * sizeof(T), &value, sizeof(T));
}

template <class To, class From>
To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  std::memcpy(&to, &from, sizeof(To));
  return to;
}

// Calls `visit` with a zero of the unsigned type that has `width` bytes: 1, 2 or 4.
template <class Visit>
auto with_word(size_t width, Visit visit) {
  if (width == 1) return visit(uint8_t{});
  if (width == 2) return visit(uint16_t{});
  return visit(uint32_t{});
}

}  // namespace
}  // namespace weightsmith
