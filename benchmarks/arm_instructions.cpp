// The program that arm_instructions.sh counts. WIDTH is 2 for bfloat16, or 4.
//
//   instructions WIDTH > BLOCK                   codes a whole block of bell-shaped floats
//   instructions WIDTH KERNELS TIMES < BLOCK     decodes it
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <random>
#include <vector>

#include "../native/block.hpp"
#include "../native/dispatch.hpp"

using namespace weightsmith;

size_t encode_normals(Shape shape, uint8_t* block) {
  std::vector<uint8_t> values(shape.bytes());
  std::mt19937 generator;
  std::normal_distribution<float> normal(0, 0.05f);
  for (size_t i = 0; i < shape.count; ++i) {
    const float value = normal(generator);
    std::memcpy(&values[i * shape.width], reinterpret_cast<const char*>(&value + 1) - shape.width,
                shape.width);
  }
  const Number number{Number::kFloat, shape.width == 2 ? 7u : 23u};
  return encode_block({shape, number, values.data(), nullptr, true}, block);
}

int main(int count, char** arguments) {
  const Shape shape{size_t(std::atoi(arguments[1])), kMaxBlockValues, 1024};
  std::vector<uint8_t> block(encoding_room(shape)), values(shape.bytes());
  if (count == 2) return !std::fwrite(block.data(), 1, encode_normals(shape, block.data()), stdout);
  const size_t size = std::fread(block.data(), 1, block.size(), stdin);
  choose_kernels(arguments[2]);
  for (int times = std::atoi(arguments[3]); times > 0; --times) {
    decode_block(block.data(), size, shape, nullptr, values.data());
  }
}
