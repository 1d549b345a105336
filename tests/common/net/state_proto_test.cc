#include "common/net/state_proto.h"

#include <functional>

#include "tests/support/status.h"

namespace kvrelay::test {
namespace {

using absl::StatusCode;

constexpr LayerShape kRecurrent = {
    .recurrent = {
        .num_heads = 5, .key_dim = 6, .value_dim = 7, .num_conv_rows = 3, .num_channels = 9}};

StateManifest ManifestWith(std::vector<LayerShape> layers) {
  KvGeometry geometry{.page_size = 4};
  geometry.SetLayers(std::move(layers));
  return OneSequence({}, geometry, std::vector<Token>{5, 6}, {});
}

StateManifest Hybrid() { return ManifestWith({kRecurrent, {2, 8}, {}}); }

absl::Status ParseChanged(const std::function<void(v1::KvManifest&)>& change) {
  v1::KvManifest proto = ToProto(Hybrid());
  change(proto);
  return FromProto(proto).status();
}

TEST(StateProtoTest, LayersThatDifferMakeVersion2) {
  const v1::KvManifest proto = ToProto(Hybrid());
  EXPECT_EQ(proto.version(), 2);
  ASSERT_EQ(proto.layers_size(), 3);
  EXPECT_EQ(proto.layers(0).ShortDebugString(),
            "recurrent { num_heads: 5 key_dim: 6 value_dim: 7 num_conv_rows: 3 num_channels: 9 }");
  EXPECT_EQ(proto.layers(1).ShortDebugString(), "num_heads: 2 head_dim: 8");
  EXPECT_EQ(proto.layers(2).ShortDebugString(), "");
  EXPECT_TRUE(FromProto(proto).value().geometry.HasSameLayers(Hybrid().geometry));
}

TEST(StateProtoTest, Version2WithLayersThatAreAlikeBecomesVersion1) {
  v1::KvManifest proto = ToProto(Hybrid());
  *proto.mutable_layers(0) = *proto.mutable_layers(2) = proto.layers(1);
  const v1::KvManifest again = ToProto(FromProto(proto).value());
  EXPECT_EQ(again.version(), 1);
  EXPECT_EQ(again.layers_size(), 0);
  EXPECT_EQ(again.num_heads(), 2);
  EXPECT_EQ(again.head_dim(), 8);
}

TEST(StateProtoTest, LayersThatContradictTheManifestAreRefusedByName) {
  using M = v1::KvManifest;
  EXPECT_THAT(ParseChanged([](M& m) { m.set_version(3); }),
              StatusIs(StatusCode::kFailedPrecondition, "has version 3"));
  EXPECT_THAT(ParseChanged([](M& m) { m.set_version(1); }), FailsWith("must have version 2"));
  EXPECT_THAT(ParseChanged([](M& m) { m.set_num_heads(2); }), FailsWith("must be 0"));
  EXPECT_THAT(ParseChanged([](M& m) { m.clear_layers(); }), FailsWith("layers has 0 entries"));
  EXPECT_THAT(ParseChanged([](M& m) { m.mutable_layers(1)->Clear(); }),
              FailsWith("none of its layers has keys"));
  EXPECT_THAT(ParseChanged([](M& m) { m.mutable_layers(2)->set_head_dim(8); }),
              FailsWith("layer 2: num_heads must be from 1"));
  EXPECT_THAT(ParseChanged([](M& m) { m.mutable_layers(1)->mutable_recurrent()->set_key_dim(1); }),
              FailsWith("layer 1: it has both"));
}

TEST(StateProtoTest, ARecurrentStateMayHaveAtMost8MiB) {
  const auto parse = [](const RecurrentShape& shape) {
    return FromProto(ToProto(ManifestWith({{.recurrent = shape}, {2, 8}})));
  };
  EXPECT_OK(parse({1, 1024, 1024, 1, 1 << 20}));
  EXPECT_THAT(parse({1, 1024, 1024, 1, (1 << 20) + 1}), FailsWith("has 8388612 bytes"));
  // The product of these is 0 modulo 2^64.
  EXPECT_THAT(parse({1 << 30, 1 << 30, 1 << 30, 1, 1}), FailsWith("num_heads must be from"));
  EXPECT_THAT(parse({1, 1, 1, -1, 1}), FailsWith("num_conv_rows must be from"));
}

TEST(StateProtoTest, AChunkMustHoldEveryHeadOfItsOwnLayer) {
  const auto verify = [](int layer, int num_heads) {
    v1::KvChunk chunk;
    SealChunk(layer, {0, 1}, num_heads, chunk.payload(), chunk);
    return VerifyChunk(chunk, Hybrid().geometry);
  };
  EXPECT_OK(verify(0, 5));
  EXPECT_OK(verify(1, 2));
  EXPECT_THAT(verify(0, 2), FailsWith("does not hold every head"));
  EXPECT_THAT(verify(1, 5), FailsWith("does not hold every head"));
  EXPECT_OK(verify(1 << 30, 1));  // Coverage refuses it.
}

}  // namespace
}  // namespace kvrelay::test
