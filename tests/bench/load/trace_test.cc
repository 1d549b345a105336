#include "bench/load/trace.h"

#include <absl/strings/str_format.h>

#include "common/base/status.h"
#include "tests/support/status.h"

namespace kvrelay::load {
namespace {

using test::FailsWith;

constexpr char kHeader[] = "TIMESTAMP,ContextTokens,GeneratedTokens\n";

// Parses a trace, and describes it as "seconds prompt output; ...".
std::string Read(const std::string& text) {
  const auto requests = ParseTrace(text);
  if (!requests.ok()) return MessageOf(requests.status());
  std::string result;
  for (const PlannedRequest& request : *requests) {
    int num_words = 0;
    for (const Passage& passage : request.passages) num_words += passage.num_words;
    absl::StrAppendFormat(&result, "%.3f %d %d; ", request.at_s, num_words, request.max_tokens);
  }
  return result;
}

constexpr char kExpected[] = "0.000 374 44; 4.500 1396 109; ";

TEST(TraceTest, AnAzureTraceIsTheSameHoweverItWasSaved) {
  for (const char* text : {"TIMESTAMP,ContextTokens,GeneratedTokens\n2023-11-16 "
                           "18:15:46.2500000,374,44\n2023-11-16 18:15:50.7500000,1396,109",
                           "sep=;\r\nTimestamp;Context Tokens;generated_tokens\r\n16.11.2023 "
                           "18:15:46,25;374;44\r\n;;\r\n16.11.2023 18:15:50,75;1.396;109,0\r\n",
                           "Our trace "
                           "{raw}\r\rgeneratedtokens\tid\ttimestamp\tcontexttokens\r109\tb\t2023-"
                           "11-16T19:15:50.75+01:00\t1 396\r44\ta\t2023-11-16T18:15:46.25Z\t374",
                           "TIMESTAMP,ContextTokens,GeneratedTokens,\n\"11/16/2023 6:15:46.25 "
                           "PM\", 374 ,44,\n\"Nov 16, 2023 6:15:50.75 PM\",\"1,396\",109,\n",
                           "TIMESTAMP,ContextTokens,GeneratedTokens\n1700158546250,3.74E+02,"
                           "44\nTIMESTAMP,ContextTokens,GeneratedTokens\n1700158550750,1396,109",
                           "TIMESTAMP,ContextTokens,GeneratedTokens\n01/02/2023 "
                           "23:59:55.25,374,44\n01/02/2023 23:59:59.75,1396,109"}) {
    EXPECT_EQ(Read(text), kExpected) << text;
  }
}

TEST(TraceTest, AMooncakeTraceIsTheSameAsLinesOrAsAList) {
  const std::string first =
      R"({"timestamp": 1000, "input_length": 374, "output_length": 44, "hash_ids": [0]})";
  const std::string second =
      R"({"Timestamp": "5500", "hash_ids": [0.0], "InputLength": "1396", "output_length": 109.0})";
  EXPECT_EQ(Read(Cat("\r\n", first, "\r\n\r\n", second)), kExpected);
  EXPECT_EQ(Read(Cat("[\n", second, ",\n", first, "\n]")), kExpected);
  EXPECT_THAT(ParseTrace(Cat(first, "\n\n{\"timestamp\": 1}")),
              FailsWith("line 3: input_length is missing"));
  EXPECT_THAT(ParseTrace(Cat(first, "\n{\"timest")), FailsWith("line 2: not valid JSON"));
}

TEST(TraceTest, WhatIsUnclearOrWrongNamesItsLineAndItsCause) {
  const std::pair<const char*, const char*> cases[] = {
      {"01/02/2023 23:59:59,1,1\n02/02/2023 00:00:01,1,1",
       "line 3: in \"02/02/2023 00:00:01\" the day could be the month"},
      {"2023-11-16 18:15,1,1",
       "line 2: \"2023-11-16 18:15\" is not a date with a time to the second"},
      {"15:46.7,1,1", "line 2: \"15:46.7\" is not a date"},
      {"45246.76096,1,1", "line 2: the unit"},
      {"0,1,1\n\n1,12.5,1", "line 4: ContextTokens must be a whole number"},
      {"0,1,-1", "line 2: GeneratedTokens must be"},
      {"0,1,", "line 2: GeneratedTokens must be"},
      {"0,1,1\n1e300,1,1", "line 3: its timestamp"},
      {"0,374.000,44", "line 2: the counts' three zeros"},
      {"0,1,396,109", "line 2: it has 4 cells"},
      {"", "no request"}};
  for (const auto& [rows, cause] : cases)
    EXPECT_THAT(ParseTrace(Cat(kHeader, rows)), FailsWith(cause));
  EXPECT_THAT(ParseTrace("time,in,out\n0,1,1"), FailsWith("ContextTokens"));
}

TEST(TraceTest, DeepNestingIsRefusedAndOverflowsNoStack) {
  const std::string deep = std::string(500'000, '[') + std::string(500'000, ']');
  EXPECT_THAT(ParseTrace(Cat("{\"hash_ids\": ", deep, "}")), FailsWith("line 1: the JSON nests"));
  EXPECT_THAT(ParsePrompts(deep), FailsWith("line 1: the JSON nests"));
}

TEST(PromptsTest, ALineWithoutAPromptIsNamed) {
  EXPECT_THAT(ParsePrompts("\"a\"\n{\"text\": \"b\"}"), FailsWith("line 2: it needs either"));
  EXPECT_THAT(ParsePrompts(R"({"prompt": "a", "max_tokens": 0})"), FailsWith("line 1: max_tokens"));
  EXPECT_THAT(ParsePrompts(R"({"messages": [{"role": "user"}]})"), FailsWith("line 1: messages"));
}

}  // namespace
}  // namespace kvrelay::load
