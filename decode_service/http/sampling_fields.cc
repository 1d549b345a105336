#include "decode_service/http/sampling_fields.h"

namespace kvrelay::http {

void ReadBasicSampling(Fields& body, GenerateParams& params) {
  params.temperature = body.Number("temperature");
  params.top_p = body.Number("top_p");
  if (params.top_p == 0.0f) params.top_p = kLeastTopP;
  params.top_k = body.Integer("top_k");
  if (const OrderedJson* seed = body.Take("seed"); seed && seed->is_number_integer()) {
    params.seed = seed->get<uint64_t>();
  } else if (seed) {
    body.Fail("seed", "must be a whole number of at most 64 bits");
  }
}

void ReadSamplingWithPenalties(Fields& body, GenerateParams& params) {
  ReadBasicSampling(body, params);
  params.min_p = body.Number("min_p");
  params.repetition_penalty = body.Number("repetition_penalty");
  params.presence_penalty = body.Number("presence_penalty").value_or(0);
  params.frequency_penalty = body.Number("frequency_penalty").value_or(0);
}

}  // namespace kvrelay::http
