#include "frames.hpp"

#include <atomic>
#include <exception>
#include <mutex>
#include <system_error>
#include <thread>
#include <vector>

#include "bytes.hpp"
#include "dispatch.hpp"
#include "errors.hpp"
#include "scratch.hpp"

namespace weightsmith {
namespace {

// Calls `work(0 .. count)`, starting them in order, on this thread and others. Rethrows the first error.
template <class Work>
void in_parallel(size_t count, unsigned threads, Work work) {
  std::atomic<size_t> next{0};
  std::exception_ptr error;
  std::once_flag failed;
  const auto worker = [&] {
    try {
      for (size_t index; (index = next++) < count;) work(index);
    } catch (...) {
      std::call_once(failed, [&] { error = std::current_exception(); });
      next = count;
    }
  };
  std::vector<std::thread> others;
  others.reserve(std::min<size_t>(threads, count));
  try {
    while (others.size() + 1 < std::min<size_t>(threads, count)) others.emplace_back(worker);
  } catch (const std::system_error&) {
    // Those that did start do all the work.
  }
  worker();
  for (std::thread& other : others) other.join();
  if (error) std::rethrow_exception(error);
}

// Hands out consecutive places in the output to frames that finish in any order.
class Turns {
 public:
  // Waits for all earlier frames, and returns where this one goes.
  size_t take(size_t index, size_t size) {
    while (turn_.load(std::memory_order_acquire) != index) std::this_thread::yield();
    const size_t place = end_;
    end_ += size;
    turn_.store(index + 1, std::memory_order_release);
    return place;
  }

  size_t end() const { return end_; }

 private:
  std::atomic<size_t> turn_{0};
  size_t end_ = 0;
};

size_t encode_frame(const uint8_t* values, Layout layout, Number number, size_t index, uint8_t* out) {
  const size_t size = encode_block({layout.shape(index), number, values + layout.offset(index), nullptr}, out + kFrameHeader);
  store(out, 0, uint32_t(size));
  store(out, 1, kernels().crc32c(out + kFrameHeader, size));
  return kFrameHeader + size;
}

}  // namespace

size_t frames_room(Layout layout) {
  const Shape first = layout.shape(0);
  return layout.whole.bytes() + layout.blocks() * (kFrameHeader + 1) + encoding_room(first) - first.bytes();
}

size_t encode_frames(const uint8_t* values, Layout layout, Number number, unsigned threads, uint8_t* out) {
  if (threads == 1 || layout.blocks() == 1) {
    size_t size = 0;
    for (size_t index = 0; index < layout.blocks(); ++index) size += encode_frame(values, layout, number, index, out + size);
    return size;
  }
  Turns turns;
  in_parallel(layout.blocks(), threads, [&](size_t index) {
    thread_local Scratch<uint8_t> scratch;
    uint8_t* frame;
    size_t size;
    try {
      frame = scratch.reserve(kFrameHeader + encoding_room(layout.shape(index)));
      size = encode_frame(values, layout, number, index, frame);
    } catch (...) {
      turns.take(index, 0);  // or the later frames would wait for ever
      throw;
    }
    std::memcpy(out + turns.take(index, size), frame, size);
  });
  return turns.end();
}

void decode_frames(const uint8_t* data, size_t size, Layout layout, unsigned threads, uint8_t* values) {
  std::vector<const uint8_t*> frames;
  for (size_t index = 0; index < layout.blocks(); ++index) {
    require(size >= kFrameHeader && load<uint32_t>(data) <= size - kFrameHeader, "it is cut short");
    frames.push_back(data);
    size -= kFrameHeader + load<uint32_t>(data);
    data += kFrameHeader + load<uint32_t>(data);
  }
  require(size == 0, "it has trailing bytes");
  // Threads work far apart: two that meet a fresh huge page together both pay to have it cleared.
  const size_t regions = std::clamp<size_t>(threads, 1, frames.size() | 1), region = (frames.size() + regions - 1) / regions;
  in_parallel(regions * region, threads, [&](size_t turn) {
    const size_t index = turn % regions * region + turn / regions;
    if (index >= frames.size()) return;
    const uint8_t* block = frames[index] + kFrameHeader;
    const size_t block_size = load<uint32_t>(frames[index], 0);
    require(kernels().crc32c(block, block_size) == load<uint32_t>(frames[index], 1), "a checksum does not match");
    decode_block(block, block_size, layout.shape(index), nullptr, values + layout.offset(index));
  });
}

}  // namespace weightsmith
