#include "kernels/kv_rewrite.h"

#include <algorithm>
#include <cmath>
#include <utility>
#include <vector>

namespace kvrelay {
namespace {

// Applies a rewrite's rotations, in the layers that share one RoPE.
class KeyRotator {
 public:
  KeyRotator(const KvRewrite& rewrite, const RopeSpec& rope)
      : attention_(rewrite.attention), half_(rope.size()) {
    for (const KeyRotation rotation : rewrite.rotations) {
      for (int i = 0; i < half_; ++i) {
        const double angle =
            rope.Angle(rotation.to_position, i) - rope.Angle(rotation.from_position, i);
        cosines_.push_back(static_cast<float>(std::cos(angle)));
        sines_.push_back(static_cast<float>(std::sin(angle)));
      }
    }
  }

  // `keys` is [count, num_kv_heads, head_dim], and gets the rotations from `first` on.
  void Rotate(int64_t first, int count, float* keys) const {
    for (int64_t slot = first; slot < first + count; ++slot) {
      const float* cosines = cosines_.data() + slot * half_;
      const float* sines = sines_.data() + slot * half_;
      for (int head = 0; head < attention_.num_kv_heads; ++head, keys += attention_.head_dim) {
        for (int i = 0; i < half_; ++i) {
          const float x = keys[i], y = keys[i + half_];
          keys[i] = x * cosines[i] - y * sines[i];
          keys[i + half_] = y * cosines[i] + x * sines[i];
        }
      }
    }
  }

 private:
  const AttentionSpec& attention_;
  const int half_;
  std::vector<float> cosines_;
  std::vector<float> sines_;
};

}  // namespace

void KvStore::Rewrite(const KvRewrite& rewrite) {
  std::vector<KeyRotator> rotators;
  rotators.reserve(rewrite.attention.ropes.size());
  for (const RopeSpec& rope : rewrite.attention.ropes) rotators.emplace_back(rewrite, rope);
  int num_written = rewrite.num_given;
  for (const SlotMove& move : rewrite.moves) num_written += move.count;

  const DType held = geometry().dtype;
  const auto type_of = [held](const SlotMove& move) { return move.rotates ? DType::kF32 : held; };
  const int64_t wide_floats = geometry().SlotBytes(DType::kF32) / sizeof(float);
  const int64_t slot_floats =
      std::max<int64_t>(wide_floats, geometry().SlotBytes(held) / sizeof(float) + 1);
  const int64_t given_floats = rewrite.num_given * wide_floats;
  std::vector<float> buffer(num_written * slot_floats);
  for (int layer = 0; layer < geometry().num_layers; ++layer) {
    const KeyRotator& rotator = rotators[rewrite.attention.RopeIndexOf(layer)];
    float* block = buffer.data() + given_floats;
    int num_rotated = rewrite.num_given;
    for (const SlotMove& move : rewrite.moves) {
      Gather({rewrite.old_pages, layer, move.from, move.count}, type_of(move), block);
      if (move.rotates) {
        rotator.Rotate(std::exchange(num_rotated, num_rotated + move.count), move.count, block);
      }
      block += move.count * slot_floats;
    }
    if (rewrite.num_given > 0) {
      std::copy_n(&rewrite.given[layer * given_floats], given_floats, buffer.data());
      rotator.Rotate(0, rewrite.num_given, buffer.data());
      Scatter({rewrite.new_pages, layer, 0, rewrite.num_given}, DType::kF32, buffer.data());
    }
    block = buffer.data() + given_floats;
    for (const SlotMove& move : rewrite.moves) {
      Scatter({rewrite.new_pages, layer, move.to, move.count}, type_of(move), block);
      block += move.count * slot_floats;
    }
  }
}

}  // namespace kvrelay
