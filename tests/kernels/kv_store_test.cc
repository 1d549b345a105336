// The contract of KvStore.

#include <algorithm>
#include <cmath>
#include <numeric>
#include <thread>

#include "kernels/kv_rewrite.h"
#include "tests/kernels/backend_fixture.h"
#include "tests/kernels/e4m3_definition.h"

namespace kvrelay {
namespace {

constexpr int kStoredLayer = 1;

using KvStoreTest = BackendTest;

std::vector<float> Gathered(const KvStore& store, const KvSlots& slots) {
  std::vector<float> values(store.geometry().SlotBytes(DType::kF32) / sizeof(float) * slots.count);
  store.Gather(slots, DType::kF32, values.data());
  return values;
}

TEST_P(KvStoreTest, GathersWhatWasScatteredThroughAnyTypesAtAnyAlignment) {
  const PageId pages[] = {4, 0, 3, 1, 2};
  for (const auto& [page_size, head_dim] : {std::pair{16, 6}, {5, 300}, {32, 24}}) {
    const KvSlots slots = {pages, kStoredLayer, page_size - 2, 2 * page_size + 3};
    const std::vector<float> values = Noise(2 * slots.count * 2 * head_dim);
    for (const DType held : kKvDTypes) {
      const auto store = backend_->CreateKvStore({2, 2, head_dim, page_size, held}, 5);
      for (const DType wire : kKvDTypes) {
        const std::vector<std::byte> sent = EncodeKv(values, wire, head_dim);
        ASSERT_EQ(sent.size(), slots.count * store->geometry().SlotBytes(wire));
        std::vector<std::byte> bytes = sent;
        bytes.insert(bytes.begin(), std::byte{0});
        store->Scatter(slots, wire, &bytes[1]);
        std::vector<float> expected = RoundedKv(values, wire, head_dim);
        if (held != wire) expected = RoundedKv(expected, held, head_dim);
        EXPECT_TRUE(SameBits(Gathered(*store, slots), expected));

        std::fill(bytes.begin(), bytes.end(), std::byte{0});
        store->Gather(slots, wire, &bytes[1]);
        bytes.erase(bytes.begin());
        EXPECT_TRUE(bytes == (held == wire ? sent : EncodeKv(expected, wire, head_dim)));
      }
    }
  }
}

TEST_P(KvStoreTest, TypesWithScalesKeepEveryByteEvenOfHeadsThatTheyWouldNotHaveWritten) {
  for (const DType dtype : {DType::kInt8, DType::kFp8}) {
    SCOPED_TRACE(NameOf(dtype));
    const auto store = backend_->CreateKvStore({2, 3, 6, 16, dtype}, 4);
    const PageId pages[] = {1, 0};
    const PageId copies[] = {2, 3};
    std::vector<uint8_t> sent(20 * 2 * 3 * (6 + 4));
    for (uint8_t& byte : sent) byte = Below(256);
    store->Scatter({pages, kStoredLayer, 9, 20}, dtype, sent.data());
    for (int i = 0; i < 2; ++i) store->CopyPage(pages[i], copies[i]);
    std::vector<uint8_t> received(sent.size());
    store->Gather({copies, kStoredLayer, 9, 20}, dtype, received.data());
    EXPECT_EQ(received, sent);
  }
}

TEST_P(KvStoreTest, ScalesKeepExtremesFiniteAndMakeAHeadWithANanOrAnInfinityNan) {
  for (const DType dtype : {DType::kInt8, DType::kFp8}) {
    SCOPED_TRACE(NameOf(dtype));
    constexpr int kDim = 300;
    constexpr float kMax = std::numeric_limits<float>::max();
    const auto store = backend_->CreateKvStore({1, 1, kDim, 16, dtype}, 1);
    const PageId page[] = {0};
    // Its scale is the least subnormal, and its quotient passes the largest code.
    const float tiny = 0x1p-149F * (dtype == DType::kInt8 ? 190.0F : 500.0F);
    for (const float odd :
         {0.0F, tiny, 1e-30F, -kMax, kNan, std::numeric_limits<float>::infinity()}) {
      std::vector<float> kv(2 * kDim);
      kv[1] = kv.back() = odd;
      store->Scatter({page, 0, 3, 1}, DType::kF32, kv.data());
      const std::vector<float> stored = Gathered(*store, {page, 0, 3, 1});
      for (int i = 0; i < 2 * kDim; ++i) {
        if (std::isfinite(odd)) {
          ASSERT_NEAR(stored[i], kv[i], std::abs(kv[i]) * 1e-6 + 0x1p-143) << odd;
        } else {
          ASSERT_TRUE(std::isnan(stored[i])) << odd;
        }
      }
    }
  }
}

TEST_P(KvStoreTest, Fp8RoundsEveryTieToEvenAndItsNeighboursToTheNearestCode) {
  const std::vector<float> cases = E4m3RoundingCases();
  const int dim = 4, num_slots = static_cast<int>(cases.size()) / 2;
  // Each head has one case and 448, so that its scale is 1.
  std::vector<float> kv;
  for (const float value : cases) kv.insert(kv.end(), {value, 448, 0, value});
  const auto store = backend_->CreateKvStore({1, 1, dim, num_slots, DType::kFp8}, 1);
  const PageId page[] = {0};
  store->Scatter({page, 0, 0, num_slots}, DType::kF32, kv.data());
  std::vector<uint8_t> bytes(num_slots * store->geometry().SlotBytes(DType::kFp8));
  store->Gather({page, 0, 0, num_slots}, DType::kFp8, bytes.data());
  const std::vector<float> stored = Gathered(*store, {page, 0, 0, num_slots});
  for (size_t i = 0; i < kv.size(); ++i) {
    ASSERT_EQ(bytes[i], NearestE4m3(kv[i])) << kv[i];
    ASSERT_EQ(stored[i], DefinedE4m3Value(bytes[i])) << kv[i];
  }
}

TEST_P(KvStoreTest, ARewriteInPlaceMovesSlotsAndTurnsTheirKeysAsDoublesDo) {
  constexpr int kHeads = 5, kDim = 22, kHalf = 9, kCols = kHeads * kDim, kSlots = 12;
  const PageId pages[] = {2, 0, 1};
  const RopeSpec rope{Noise(kHalf), 1, /*exact_from=*/1000};
  const AttentionSpec spec{kHeads, kHeads, kDim, 1, {{Noise(4)}, rope}, /*layer_ropes=*/{0, 1}};
  // Slot 0 is given. Slots 1 to 6 come from 3 to 8, and 7 and 8 from 1 and 2, without rotation.
  const SlotMove moves[] = {{3, 1, 6, true}, {1, 7, 2, false}};
  const KeyRotation rotations[] = {{0, 5},   {3, 1},   {4, 2}, {5, 3}, {6, 2'000'000'000},
                                   {7, 999}, {8, 1000}};
  const int sources[kSlots] = {0, 3, 4, 5, 6, 7, 8, 1, 2, 9, 10, 11};
  for (const DType dtype : kKvDTypes) {
    const auto store = backend_->CreateKvStore({2, kHeads, kDim, 4, dtype}, 3);
    for (const int layer : {0, 1})
      store->Scatter({pages, layer, 0, kSlots}, DType::kF32, Noise(2 * kSlots * kCols).data());
    std::vector<float> before = Gathered(*store, {pages, kStoredLayer, 0, kSlots});
    const std::vector<float> given = Noise(2 * 2 * kCols);
    for (const int half : {0, 1})
      std::copy_n(&given[(2 * kStoredLayer + half) * kCols], kCols, &before[half * kSlots * kCols]);

    std::vector<double> expected;
    for (int i = 0; i < 2 * kSlots * kCols; ++i) {
      const int slot = i / kCols % kSlots, d = i % kDim;
      const float* source = &before[i + (sources[slot] - slot) * kCols];
      expected.push_back(*source);
      if (i / kCols >= std::ssize(rotations) || d >= 2 * kHalf) continue;
      const double angle = rope.Angle(rotations[slot].to_position, d % kHalf) -
                           rope.Angle(rotations[slot].from_position, d % kHalf);
      expected.back() = *source * std::cos(angle) +
                        (d < kHalf ? -source[kHalf] : source[-kHalf]) * std::sin(angle);
    }
    store->Rewrite({pages, pages, moves, /*num_given=*/1, given, rotations, spec});
    const std::vector<float> after = Gathered(*store, {pages, kStoredLayer, 0, kSlots});
    const double tolerance = dtype == DType::kFp8 ? 0.06 : 0.006;
    EXPECT_TRUE(Near(after, expected, dtype == DType::kF32 ? 1e-6 : tolerance)) << NameOf(dtype);
    EXPECT_TRUE(SameBits(std::span(after).subspan(7 * kCols, 2 * kCols),
                         std::span(before).subspan(kCols, 2 * kCols)));
  }
}

TEST_P(KvStoreTest, MovesMoreSlotsThanAnyBufferHolds) {
  for (const auto& [head_dim, num_slots] : {std::pair{1, 9000}, {255, 5000}}) {
    std::vector<PageId> pages(num_slots);
    std::iota(pages.rbegin(), pages.rend(), 0);
    const auto store = backend_->CreateKvStore({1, 1, head_dim, 1, DType::kInt8}, num_slots);
    const std::vector<std::byte> sent =
        EncodeKv(Noise(2 * (num_slots - 1) * head_dim), DType::kInt8, head_dim);
    store->Scatter({pages, 0, 1, num_slots - 1}, DType::kInt8, sent.data());
    const SlotMove move{1, 0, num_slots - 1, false};
    store->Rewrite({.old_pages = pages, .new_pages = pages, .moves = {&move, 1}, .attention = {}});
    std::vector<std::byte> bytes(sent.size());
    store->Gather({pages, 0, 0, num_slots - 1}, DType::kInt8, bytes.data());
    EXPECT_TRUE(bytes == sent) << head_dim;
  }
}

TEST_P(KvStoreTest, CopiesEveryLayerOfOnePageAndNothingElse) {
  constexpr int kPages = 37;
  const auto store = backend_->CreateKvStore({3, 2, 4, 16, DType::kF32}, kPages);
  const auto slots = [](const PageId& page, int layer) {
    return KvSlots{{&page, 1}, layer, 0, 16};
  };
  std::vector<std::vector<float>> contents;
  for (int i = 0; i < kPages * 3; ++i) {
    contents.push_back(Noise(2 * 16 * 2 * 4));
    store->Scatter(slots(i / 3, i % 3), DType::kF32, contents[i].data());
  }
  store->CopyPage(35, 2);
  for (int i = 0; i < kPages * 3; ++i) {
    const int source = i / 3 == 2 ? 35 * 3 + i % 3 : i;
    EXPECT_TRUE(SameBits(Gathered(*store, slots(i / 3, i % 3)), contents[source])) << i;
  }
}

// Under ThreadSanitizer this also shows that neither side even reads the other's slots.
TEST_P(KvStoreTest, ATransferAndTheEngineCanShareAPage) {
  const auto store = backend_->CreateKvStore({2, 1, 16, 16, DType::kF16}, 1);
  const auto attention = backend_->CreateAttention({1, 1, 16, 0.7F});
  const int32_t zero[] = {0};
  const int32_t indptr[] = {0, 1};
  const int32_t one[] = {1};
  const PagedBatch batch = {zero, indptr, indptr, zero, one};
  const std::vector<float> shipped = Rounded(Noise(2 * 15 * 16), DType::kF16);
  Grid qkv(1, 3 * 16, Rounded(Noise(3 * 16), DType::kF16));
  Grid out(1, 16);

  std::jthread transfer([&] {
    for (int i = 0; i < 100; ++i) {
      store->Scatter({zero, kStoredLayer, 1, 15}, DType::kF32, shipped.data());
      ASSERT_TRUE(SameBits(Gathered(*store, {zero, kStoredLayer, 1, 15}), shipped));
    }
  });
  attention->Plan(batch, *store);
  for (int i = 0; i < 100; ++i) {
    attention->RotateAndStore(kStoredLayer, qkv.rows());
    attention->Attend(kStoredLayer, 0, qkv.rows().Columns(0, 16), out.rows());
    ASSERT_TRUE(SameBits(out.Values(), {qkv.row(0) + 32, 16}));
  }
}

TEST_P(KvStoreTest, ReachesPagesBeyondFourBillionElements) {
  const KvGeometry geometry = {2, 1, 64, 16, DType::kF16};
  constexpr int kWrap = 1 << 20;  // pages in 2^32 elements
  const auto store = backend_->CreateKvStore(geometry, kWrap + 2);
  const PageId low[] = {0, 1};
  const PageId high[] = {kWrap, kWrap + 1};
  const std::vector<float> low_values = Rounded(Noise(2 * 32 * 64), DType::kF16);
  const std::vector<float> high_values(low_values.size(), 0.25F);
  store->Scatter({low, kStoredLayer, 0, 32}, DType::kF32, low_values.data());
  store->Scatter({high, kStoredLayer, 0, 32}, DType::kF32, high_values.data());
  store->CopyPage(kWrap + 1, kWrap);
  EXPECT_TRUE(SameBits(Gathered(*store, {low, kStoredLayer, 0, 32}), low_values));

  const int32_t positions[] = {31};
  const int32_t qo_indptr[] = {0, 1};
  const int32_t kv_indptr[] = {0, 2};
  const int32_t last_page_len[] = {16};
  const PagedBatch batch = {positions, qo_indptr, kv_indptr, high, last_page_len};
  const auto attention = backend_->CreateAttention({1, 1, 64, 1});
  Grid out(1, 64);
  attention->Plan(batch, *store);
  attention->Attend(kStoredLayer, 0, Grid(1, 64, Noise(64)).rows(), out.rows());
  EXPECT_TRUE(Near(out.Values(), std::vector<double>(64, 0.25), 1e-6));
}

KVRELAY_FOR_EACH_BACKEND(KvStoreTest);

}  // namespace
}  // namespace kvrelay
