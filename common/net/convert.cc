#include "common/net/convert.h"

#include <grpcpp/support/status.h>

#include "common/base/status.h"
#include "common/base/utf8.h"
#include "common/net/error_text.h"

namespace kvrelay {

grpc::Status ToGrpc(const absl::Status& status) {
  return {static_cast<grpc::StatusCode>(status.code()), ErrorText(MessageOf(status))};
}

absl::Status FromGrpc(const grpc::Status& status) {
  return {static_cast<absl::StatusCode>(status.error_code()), ToValidUtf8(status.error_message())};
}

v1::DType ToProto(DType dtype) {
  switch (dtype) {
    case DType::kF32:
      return v1::D_TYPE_F32;
    case DType::kF16:
      return v1::D_TYPE_F16;
    case DType::kBF16:
      return v1::D_TYPE_BF16;
    case DType::kInt8:
      return v1::D_TYPE_INT8;
    case DType::kFp8:
      return v1::D_TYPE_FP8;
  }
  return v1::D_TYPE_UNSPECIFIED;
}

absl::StatusOr<DType> FromProto(v1::DType dtype) {
  for (const DType known : kAllDTypes) {
    if (ToProto(known) == dtype) return known;
  }
  return InvalidArgument("dtype ", static_cast<int>(dtype), " is not f32, f16, bf16, int8 or fp8");
}

v1::Fingerprint ToProto(const Fingerprint& fingerprint) {
  v1::Fingerprint proto;
  proto.set_architecture(fingerprint.architecture);
  proto.set_shapes(fingerprint.shapes);
  proto.set_rope(fingerprint.rope);
  proto.set_weights(fingerprint.weights);
  proto.set_quantization(fingerprint.quantization);
  return proto;
}

Fingerprint FromProto(const v1::Fingerprint& fingerprint) {
  return {fingerprint.architecture(), fingerprint.shapes(), fingerprint.rope(),
          fingerprint.weights(), fingerprint.quantization()};
}

}  // namespace kvrelay
