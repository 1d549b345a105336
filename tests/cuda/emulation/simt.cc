#include "kernels/cuda/simt.h"

#include <algorithm>
#include <boost/context/fiber.hpp>
#include <boost/context/pooled_fixedsize_stack.hpp>
#include <numeric>
#include <random>
#include <utility>
#include <vector>

namespace kvrelay::emulation {
namespace {

namespace context = boost::context;
using cuda::kWarpSize;

constexpr int kHopperSharedBytes = 227 << 10;
constexpr unsigned kMaxGridSide = 65535;  // of y and z
constexpr size_t kStackBytes = 32 << 10;
constexpr int kGuardBytes = 1 << 10;
constexpr unsigned char kSharedPoison = 0xFF;

using Product = std::array<std::array<float, 8>, 16>;

Product ProductOf(const std::array<Offer, kWarpSize>& offers, DType dtype) {
  float elements[kWarpSize][12], left[16][16], right[16][8];
  Convert(offers.data(), dtype, elements, DType::kF32, sizeof elements / sizeof(float));
  for (int lane = 0; lane < kWarpSize; ++lane) {
    for (int i = 0; i < 8; ++i)
      left[LeftElement(lane, i).row][LeftElement(lane, i).col] = elements[lane][i];
    for (int i = 0; i < 4; ++i)
      right[RightElement(lane, i).row][RightElement(lane, i).col] = elements[lane][8 + i];
  }
  Product product{};
  for (int row = 0; row < 16; ++row) {
    for (int k = 0; k < 16; ++k) {
      for (int col = 0; col < 8; ++col) product[row][col] += left[row][k] * right[k][col];
    }
  }
  return product;
}

// Asynchronous operations of one thread. They take effect as late as they may: when they are waited
// for.
template <typename Operation>
class Pending {
 public:
  void Start(const Operation& operation) { open_.push_back(operation); }
  void Commit() { groups_.push_back(std::exchange(open_, {})); }

  template <typename Complete>
  void Await(int num_pending, Complete complete) {
    for (; std::ssize(groups_) > num_pending; groups_.erase(groups_.begin())) {
      for (const Operation& operation : groups_.front()) complete(operation);
    }
  }

 private:
  std::vector<Operation> open_;
  std::vector<std::vector<Operation>> groups_;
};

// One block at a time, of one kernel.
class Block {
 public:
  Block(const cuda::LaunchShape& shape, bool starts_early, const std::function<void()>& kernel)
      : kernel_(kernel),
        starts_early_(starts_early),
        shared_bytes_(shape.shared_bytes),
        shared_(shared_bytes_ + kGuardBytes),
        threads_(shape.num_threads),
        warps_(shape.num_threads / kWarpSize) {
    std::iota(warps_.begin(), warps_.end(), 0);
  }

  void Run() {
    static context::pooled_fixedsize_stack stacks(kStackBytes);
    std::ranges::fill(shared_, kSharedPoison);
    for (Thread& thread : threads_) {
      thread.state = State::kAtBarrier;
      thread.copies = {};
      thread.has_awaited_kernels = false;
      thread.fiber =
          context::fiber(std::allocator_arg, stacks, [this, &thread](context::fiber&& scheduler) {
            scheduler_ = std::move(scheduler);
            kernel_();
            if (starts_early_ && !thread.has_awaited_kernels) {
              Fail("a thread that started early never waited for the earlier kernels");
            }
            thread.state = State::kDone;
            return std::move(scheduler_);
          });
    }
    while (std::ranges::count(threads_, State::kDone, &Thread::state) < std::ssize(threads_)) {
      std::shuffle(warps_.begin(), warps_.end(), Random());
      for (const int warp : warps_) RunWarp(warp);
    }
    if (std::count(shared_.begin() + shared_bytes_, shared_.end(), kSharedPoison) != kGuardBytes) {
      Fail("a kernel wrote past its shared memory");
    }
  }

  void* shared() { return shared_.data(); }
  void SyncBlock() { Pause(State::kAtBarrier); }

  void AwaitEarlierKernels() { threads_[threadIdx.x].has_awaited_kernels = true; }

  // The target is garbage from now until the wait.
  void CopyAsync(void* shared, const void* global, bool exists) {
    copies().Start(
        {static_cast<uint4*>(shared), exists ? *static_cast<const uint4*>(global) : uint4{}});
    *static_cast<uint4*>(shared) = {~0U, ~0U, ~0U, ~0U};
  }

  Pending<std::pair<uint4*, uint4>>& copies() { return threads_[threadIdx.x].copies; }
  Pending<WarpgroupProduct>& products() { return threads_[threadIdx.x].products; }

  // Does it as eight products of one warp.
  void Complete(const WarpgroupProduct& product) {
    const uint32_t* const left = product.left;
    const std::array<Offer, kWarpSize>& met = MeetWarp({left[0], left[1], left[2], left[3]});
    if (std::exchange(product_round_, round_) != round_) {
      std::array<Offer, kWarpSize> offers = met;
      for (int fragment = 0; fragment < std::ssize(products_); ++fragment) {
        for (int lane = 0; lane < kWarpSize; ++lane) {
          uint16_t right[4];
          for (int i = 0; i < 4; ++i) {
            const auto [k, within] = RightElement(lane, i);
            const int col = 8 * fragment + within;
            const int offset = product.right_offset +
                               (product.rows_are_columns ? 128 * col + 2 * k : 128 * k + 2 * col);
            std::memcpy(&right[i], &shared_.at(ignores_swizzle_ ? offset : Swizzled(offset)),
                        sizeof right[i]);
          }
          std::memcpy(&offers[lane][4], right, sizeof right);
        }
        products_[fragment] = ProductOf(offers, product.dtype);
      }
    }
    for (int i = 0; i < 4 * std::ssize(products_); ++i) {
      const auto [row, col] = SumElement(static_cast<int>(threadIdx.x) % kWarpSize, i % 4);
      product.sums[i] = (product.adds ? product.sums[i] : 0) + products_[i / 4][row][col];
    }
  }

  // The first lane to go on does the work of all.
  void MultiplyAdd(const Offer& operands, DType dtype, float (&sums)[4]) {
    const std::array<Offer, kWarpSize>& offers = MeetWarp(operands);
    if (std::exchange(product_round_, round_) != round_) products_[0] = ProductOf(offers, dtype);
    for (int i = 0; i < 4; ++i) {
      const auto [row, col] = SumElement(static_cast<int>(threadIdx.x) % kWarpSize, i);
      sums[i] += products_[0][row][col];
    }
  }

  const std::array<Offer, kWarpSize>& MeetWarp(const Offer& offer) {
    // A lane may make its next offer before the others have read this one.
    std::array<Offer, kWarpSize>& offers = offers_[round_ % 2];
    offers[threadIdx.x % kWarpSize] = offer;
    Pause(State::kAtMeeting);
    return offers;
  }

 private:
  enum class State { kAtBarrier, kAtMeeting, kDone };

  struct Thread {
    context::fiber fiber;
    State state = State::kDone;
    Pending<std::pair<uint4*, uint4>> copies;
    Pending<WarpgroupProduct> products;
    bool has_awaited_kernels = false;
  };

  static std::minstd_rand& Random() {
    static std::minstd_rand random;
    return random;
  }

  void Pause(State state) {
    threads_[threadIdx.x].state = state;
    context::fiber scheduler = std::move(scheduler_).resume();
    scheduler_ = std::move(scheduler);
  }

  // Runs a warp until each of its lanes is at a barrier, or done.
  void RunWarp(int warp) {
    for (int num_meeting = kWarpSize; num_meeting > 0; ++round_) {
      if (num_meeting < kWarpSize) Fail("only some lanes of a warp reached a shuffle");
      num_meeting = 0;
      const unsigned order = Random()() % kWarpSize;
      for (unsigned turn = 0; turn < kWarpSize; ++turn) {
        threadIdx = {warp * kWarpSize + (turn ^ order), 0, 0};
        Thread& thread = threads_[threadIdx.x];
        if (thread.state == State::kDone) continue;
        thread.fiber = std::move(thread.fiber).resume();
        num_meeting += thread.state == State::kAtMeeting ? 1 : 0;
      }
    }
  }

  const std::function<void()>& kernel_;
  const bool starts_early_;
  const bool ignores_swizzle_ = HasFault("wrong_warpgroups");
  const int shared_bytes_;
  std::vector<unsigned char> shared_;
  std::vector<Thread> threads_;
  std::vector<int> warps_;
  context::fiber scheduler_;
  std::array<Offer, kWarpSize> offers_[2] = {};
  unsigned round_ = 0;
  std::array<Product, cuda::kWarpgroupColumns / 8> products_{};
  unsigned product_round_ = 0;
};

Block* running = nullptr;

}  // namespace

void RunGrid(const cuda::LaunchShape& shape, bool starts_early,
             const std::function<void()>& kernel) {
  if (shape.num_threads % kWarpSize != 0 || shape.num_threads > 1024 ||
      shape.shared_bytes > kHopperSharedBytes || shape.grid.y > kMaxGridSide ||
      shape.grid.z > kMaxGridSide) {
    Fail("a launch is beyond the device's limits");
  }
  Block block(shape, starts_early, kernel);
  running = &block;
  // Backwards, since no kernel may rely on an order.
  for (unsigned z = shape.grid.z; z-- > 0;) {
    for (unsigned y = shape.grid.y; y-- > 0;) {
      for (unsigned x = shape.grid.x; x-- > 0;) {
        blockIdx = {x, y, z};
        block.Run();
      }
    }
  }
  running = nullptr;
}

void* SharedMemory() { return running->shared(); }
void SyncBlock() { running->SyncBlock(); }
void AwaitEarlierKernels() { running->AwaitEarlierKernels(); }
void CopyAsync(void* shared, const void* global, bool exists) {
  running->CopyAsync(shared, global, exists);
}
void CommitCopies() { running->copies().Commit(); }
void AwaitCopies(int num_pending) {
  running->copies().Await(num_pending, [](const auto& copy) { *copy.first = copy.second; });
}
void StartWarpgroupProduct(const WarpgroupProduct& product) { running->products().Start(product); }
void CommitWarpgroupProducts() { running->products().Commit(); }
void AwaitWarpgroupProducts(int num_pending) {
  running->products().Await(num_pending, [](const auto& product) { running->Complete(product); });
}
void MultiplyAdd(const Offer& operands, DType dtype, float (&sums)[4]) {
  running->MultiplyAdd(operands, dtype, sums);
}
const std::array<Offer, kWarpSize>& MeetWarp(const Offer& offer) {
  return running->MeetWarp(offer);
}

}  // namespace kvrelay::emulation
