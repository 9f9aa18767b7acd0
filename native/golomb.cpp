#include "golomb.hpp"

#include <type_traits>

#include "bits.hpp"
#include "bytes.hpp"

namespace weightsmith {
namespace {

// Calls `visit` with the form as a constant, so that each gets a loop of its own.
template <class Visit>
auto with_form(SignForm form, Visit visit) {
  if (form == SignForm::kUnsigned) return visit(std::integral_constant<SignForm, SignForm::kUnsigned>{});
  if (form == SignForm::kH264) return visit(std::integral_constant<SignForm, SignForm::kH264>{});
  return visit(std::integral_constant<SignForm, SignForm::kSignBit>{});
}

uint64_t code_number(uint32_t word, SignForm form) {
  const int64_t value = int32_t(word);
  if (form == SignForm::kUnsigned) return word;
  return form == SignForm::kH264 ? fold_sign(value) : uint64_t(value < 0 ? -value : value);
}

}  // namespace

uint64_t golomb_bits(const uint8_t* values, size_t count, GolombCode code) {
  return with_form(code.form, [=](auto form) {
    uint64_t bits = form == SignForm::kSignBit ? count : 0;
    for (size_t i = 0; i < count; ++i)
      bits += golomb_length(code_number(load<uint32_t>(values, i), form), code.order);
    return bits;
  });
}

size_t golomb_encode(const uint8_t* values, size_t count, GolombCode code, uint8_t* out) {
  return with_form(code.form, [=](auto form) {
    BitWriter writer(out);
    for (size_t i = 0; i < count; ++i) {
      const uint32_t word = load<uint32_t>(values, i);
      writer.put_unsigned(code_number(word, form), code.order);
      if (form == SignForm::kSignBit) writer.put(word >> 31, 1);
    }
    return size_t(writer.finish() - out);
  });
}

size_t golomb_decode(const uint8_t* data, size_t size, GolombCode code, size_t count, uint8_t* values) {
  return with_form(code.form, [=](auto form) {
    BitReader reader(data, size);
    for (size_t i = 0; i < count; ++i) {
      int64_t value =
          form == SignForm::kH264 ? reader.get_signed(code.order) : reader.get_unsigned(code.order);
      if (form == SignForm::kSignBit) {
        const int64_t negative = reader.get(1);
        value = (value ^ -negative) + negative;
      }
      require(form == SignForm::kUnsigned ? value == uint32_t(value) : value == int32_t(value),
              "a value does not fit 32 bits");
      store(values, i, uint32_t(value));
    }
    return reader.bytes_read();
  });
}

}  // namespace weightsmith
