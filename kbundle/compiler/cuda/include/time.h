// clock and clock_t are built in.
#pragma once
