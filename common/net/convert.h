// Conversions between our basic types and their protobuf and gRPC counterparts.
#pragma once

#include <absl/status/statusor.h>

#include <span>

#include "common/base/token.h"
#include "common/format/fingerprint.h"
#include "kernels/dtype.h"
#include "kvrelay/v1/kv_state.pb.h"

namespace grpc {
class Status;
}  // namespace grpc

namespace kvrelay {

inline std::span<const Token> AsSpan(const google::protobuf::RepeatedField<Token>& tokens) {
  return {tokens.data(), static_cast<size_t>(tokens.size())};
}

grpc::Status ToGrpc(const absl::Status& status);
absl::Status FromGrpc(const grpc::Status& status);

v1::DType ToProto(DType dtype);
absl::StatusOr<DType> FromProto(v1::DType dtype);

v1::Fingerprint ToProto(const Fingerprint& fingerprint);
Fingerprint FromProto(const v1::Fingerprint& fingerprint);

}  // namespace kvrelay
