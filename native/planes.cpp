#include "planes.hpp"

#include <algorithm>
#include <functional>
#include <type_traits>
#include <utility>
#include <vector>

#include "bytes.hpp"

namespace weightsmith {
namespace {

// Bytes go a word at a time, so a shift moves bits into their neighbours. This mask takes them out again:
// it has the low `bits` of each `every`.
template <class Word>
constexpr Word in_each(size_t every, size_t bits) {
  return Word((~uint64_t{0} >> (64 - bits)) * (~uint64_t{0} / ((uint64_t{1} << every) - 1)));
}

// Calls `visit(zero, bits, packed, first, step)` with the places of each word of the plane and of its
// numbers.
template <class Visit>
void for_each_word(Records records, Plane plane, Visit visit) {
  const auto walk = [=](auto word, auto bits) {
    const size_t step = plane.bits == 8 ? plane.size : plane.stride;
    for (size_t i = 0, first = 0; i < records.count; ++i) {
      const size_t start = records.order[i] * records.size + plane.offset;
      for (size_t run = start; run < start + plane.size; run += step, first += step * 8 / bits) {
        for (size_t at = 0; at < step; at += sizeof word) visit(word, bits, run + at, first + at, step);
      }
    }
  };
  const auto with_bits = [=](auto word) {
    if (plane.bits == 1) return walk(word, std::integral_constant<size_t, 1>{});
    if (plane.bits == 2) return walk(word, std::integral_constant<size_t, 2>{});
    if (plane.bits == 4) return walk(word, std::integral_constant<size_t, 4>{});
    walk(word, std::integral_constant<size_t, 8>{});
  };
  (plane.bits == 8 ? plane.size : plane.stride) % 8 ? with_bits(uint8_t{}) : with_bits(uint64_t{});
}

// With a stride of 1, a byte's numbers are neighbours, and fill a word. Calls `visit(zero, packed, index)`.
template <class Visit>
void for_each_byte(Records records, Plane plane, Visit visit) {
  const uint32_t* const end = records.order + records.count;
  if (records.count && plane.size == records.size &&
      std::adjacent_find(records.order, end, std::greater_equal{}) == end) {
    plane.size *= std::exchange(records.count, 1);  // one long loop, which vectorises
  }
  const auto walk = [=](auto word) {
    for (size_t i = 0; i < records.count; ++i) {
      const size_t start = records.order[i] * records.size + plane.offset;
      for (size_t at = 0; at < plane.size; ++at) visit(word, start + at, i * plane.size + at);
    }
  };
  plane.bits == 1 ? walk(uint64_t{}) : plane.bits == 2 ? walk(uint32_t{}) : walk(uint16_t{});
}

// A byte's halves move apart, then their halves, and so on.
template <class Word>
Word spread(Word word) {
  for (size_t gap = 4 * sizeof word, bits = 4; gap >= 8; gap /= 2, bits /= 2) {
    word = Word(word | word << (gap - bits)) & in_each<Word>(gap, bits);
  }
  return word;
}

template <class Word>
uint8_t gathered(Word word) {
  for (size_t gap = 8, bits = 8 / sizeof word; bits < 8; gap *= 2, bits *= 2) {
    word &= in_each<Word>(gap, bits);
    word |= word >> (gap - bits);
  }
  return uint8_t(word);
}

}  // namespace

void unpack_plane(const uint8_t* data, Records records, Plane plane, uint8_t* numbers) {
  if (plane.stride == 1 && plane.bits < 8) {
    return for_each_byte(records, plane, [=](auto word, size_t packed, size_t index) {
      using Word = decltype(word);
      store(numbers, index, Word(load<Word>(numbers, index) | spread<Word>(data[packed]) << plane.shift));
    });
  }
  for_each_word(records, plane, [=](auto word, auto bits, size_t packed, size_t first, size_t step) {
    using Word = decltype(word);
    word = load<Word>(data + packed);
    for (size_t low = 0; low < 8; low += bits, first += step) {
      const Word part = Word((word >> low & in_each<Word>(8, bits)) << plane.shift);
      store(numbers + first, 0, Word(load<Word>(numbers + first) | part));
    }
  });
}

void pack_plane(const uint8_t* numbers, Records records, Plane plane, uint8_t* data) {
  if (plane.stride == 1 && plane.bits < 8) {
    return for_each_byte(records, plane, [=](auto word, size_t packed, size_t index) {
      using Word = decltype(word);
      data[packed] = gathered(Word(load<Word>(numbers, index) >> plane.shift));
    });
  }
  for_each_word(records, plane, [=](auto word, auto bits, size_t packed, size_t first, size_t step) {
    using Word = decltype(word);
    for (size_t low = 0; low < 8; low += bits, first += step) {
      word |= Word((load<Word>(numbers + first) >> plane.shift & in_each<Word>(8, bits)) << low);
    }
    store(data + packed, 0, word);
  });
}

void flip_negatives(uint8_t* numbers, size_t count) {
  for (size_t i = 0; i < count; ++i)
    numbers[i] = numbers[i] & 0x80 ? uint8_t(0x80 | -numbers[i]) : numbers[i];
}

ClassEnds order_by_class(const uint8_t* scales, size_t count, size_t per_row, uint32_t* order) {
  const auto log = [=](size_t i) { return load<uint16_t>(scales, i) & 0x7fff; };  // or close to it
  std::vector<uint8_t> classes(count);
  for (size_t start = 0; start < count; start += per_row) {
    uint64_t sum = 0;
    for (size_t i = start; i < start + per_row; ++i) sum += log(i);
    const int least = int(sum / per_row) - 512;
    for (size_t i = start; i < start + per_row; ++i)
      classes[i] = uint8_t(std::clamp(log(i) - least, 0, 1023) >> 8);
  }
  ClassEnds ends{};
  for (uint8_t each = 1; each < ends.size(); ++each) {
    ends[each] = ends[each - 1] + std::count(classes.begin(), classes.end(), each - 1);
  }
  for (size_t i = 0; i < count; ++i) order[ends[classes[i]]++] = uint32_t(i);
  return ends;
}

}  // namespace weightsmith
