#pragma once

#include "common/server/url.h"
