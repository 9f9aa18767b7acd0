#!/usr/bin/env bash
# The instructions that decoding takes for each value on aarch64, counted by qemu. It says nothing of time.
# Run `make test-arm` first, which builds the library.
set -euo pipefail
cd "$(dirname "$0")/.."
program=build/arm/instructions
aarch64-linux-gnu-g++ -O2 -static benchmarks/arm_instructions.cpp build/arm/native/libcodecs.a -o $program

# qemu lists each straight run of instructions when it first meets it, and logs its address whenever it runs.
count() {
  qemu-aarch64 -d in_asm,exec,nochain -D /dev/stdout $program "$@" <$program.block |
    awk '/^0x/ { ++fresh } /^Trace/ { if (fresh) size[$3] = fresh; fresh = 0; all += size[$3] } END { print all }'
}
for width in 2 4; do
  qemu-aarch64 $program $width >$program.block
  for kernels in portable neon; do
    once=$(count $width $kernels 1) never=$(count $width $kernels 0)
    awk "BEGIN { printf \"$width bytes, $kernels: %.1f\n\", ($once - $never) / 2^20 }"
  done
done
