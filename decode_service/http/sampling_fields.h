// The fields for sampling that several protocols spell alike.
#pragma once

#include "decode_service/http/fields.h"
#include "decode_service/serving/generate_request.h"

namespace kvrelay::http {

// Reads temperature, top_p, top_k and seed.
void ReadBasicSampling(Fields& body, GenerateParams& params);

// Reads those, min_p and the penalties.
void ReadSamplingWithPenalties(Fields& body, GenerateParams& params);

}  // namespace kvrelay::http
