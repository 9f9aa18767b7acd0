#include <arm_neon.h>

#define WEIGHTSMITH_VECTOR_BYTES 16
#include "codebooks.hpp"
#include "crc32c.hpp"
#include "grids.hpp"
#include "half_rounds.hpp"
#include "neon_bytes.hpp"
#include "rounds.hpp"
#include "searches.hpp"
#include "shuffles.hpp"
#include "sums.hpp"

namespace weightsmith {
namespace {

struct Neon {
  using V = Vector;
  static constexpr size_t kWidth = 4;

  static uint16x4_t low_words(V value) { return vmovn_u32(uint32x4_t(value)); }

  static V widen(uint8_t, const uint8_t* data) {
    return V(vmovl_u16(vget_low_u16(vmovl_u8(vcreate_u8(load<uint32_t>(data))))));
  }
  static V widen(uint16_t, const uint8_t* data) { return V(vmovl_u16(load<uint16x4_t>(data))); }
  static V widen(uint32_t, const uint8_t* data) { return load<V>(data); }

  static void narrow(uint8_t, uint8_t* data, V value) {
    const uint8x8_t bytes = vmovn_u16(vcombine_u16(low_words(value), low_words(value)));
    store(data, 0, vget_lane_u32(vreinterpret_u32_u8(bytes), 0));
  }
  static void narrow(uint16_t, uint8_t* data, V value) { store(data, 0, low_words(value)); }
  static void narrow(uint32_t, uint8_t* data, V value) { store(data, 0, value); }

  static V sides(const int16_t* sides) { return V(vmovl_s16(vld1_s16(sides))); }
  static V bins(const uint8_t* symbols, const int16_t* origins) {  // only their low 16 bits count
    const uint16x4_t narrow = vget_low_u16(vmovl_u8(vcreate_u8(load<uint32_t>(symbols))));
    return V(vaddl_u16(narrow, vreinterpret_u16_s16(vld1_s16(origins))));
  }
  static V gather(const uint32_t* table, V i) {
    return V{table[i[0]], table[i[1]], table[i[2]], table[i[3]]};
  }
  static V divide(V x, V divisor) { return divide_by_reciprocal(x, divisor); }
  static bool any(V value) { return vmaxvq_u32(uint32x4_t(value)) != 0; }

  // As `bits_of`, for four lanes.
  static uint32_t bits_of(SignedVector mask) {
    return vaddvq_u32(uint32x4_t(as_unsigned(mask) & V{0x201, 0x202, 0x204, 0x208}));
  }

  static void spill(V& x, V fullness, V limit, uint8_t*& top) {
    const SignedVector full = fullness >= limit;
    const uint32_t bits = bits_of(full);
    vst1_u8(top, vtbl1_u8(vreinterpret_u8_u16(low_words(x)), vld1_u8(kShuffles.gather[uint8_t(bits)])));
    top += bits >> 8;
    x = full ? x >> 16 : x;
  }

  static void refill(V& x, const uint8_t*& top) {
    const SignedVector low = x < kStateFloor;
    const uint32_t bits = bits_of(low);
    top -= bits >> 8;
    const uint8x8_t words = vtbl1_u8(vld1_u8(top), vld1_u8(kShuffles.spread[uint8_t(bits)]));
    x = low ? x << 16 | V(vmovl_u16(vreinterpret_u16_u8(words))) : x;
  }
};

}  // namespace

const Kernels kNeon = {
    "neon", 4, nullptr, encode_any<Neon>, decode_any<Neon>, expand_sides, sum_rows, sum_columns,
    snap_to_grid, read_off_grid, search_scales, search_codebook, kApartKernels<NeonBytes, Neon>, crc32c,
};

}  // namespace weightsmith
