/* A stand-in for NVIDIA's three driver libraries, on which the real PyNvVideoCodec runs.
   "Device" memory is host memory, and Python callbacks encode and decode (see __init__.py).
   Misuse fails the call and is reported to Python, which fails the test. */
#pragma once

#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#include <ffnvcodec/dynlink_cuda.h>

/* Mirrored by Controls in __init__.py. */
typedef struct {
    void (*report)(const char *violation);
    /* Both return the size written, or 0 on failure. */
    int (*encode)(int hevc, int qp, int width, int height, const uint8_t *nv12, uint8_t *out,
                  int capacity);
    int (*decode)(int hevc, const uint8_t *picture, int size, int *width, int *height,
                  uint8_t *nv12, int capacity);
    int has_encoder;
    int decoder_count;
    int session_cap;
    int frames_until_failure; /* Negative for never. */
    int encoder_count;
    int live_session_count;
    int live_context_count;
    int live_decoder_count;
    int encoders_initialised;
    int frames_encoded;
    int frames_in_flight; /* Submitted to any session, and not yet waited for. */
    int frames_decoded;
    int last_device;
} Controls;

extern Controls controls;

#define REQUIRE(condition, status)             \
    do {                                       \
        if (!(condition)) {                    \
            controls.report(#condition);       \
            return status;                     \
        }                                      \
    } while (0)

#define DEFINE_STUB(name) \
    int name() { return 0; }

/* Copies stay queued in their stream until these run them, which exposes a missing wait. */
void run_stream(CUstream stream);
void run_stream_until(CUstream stream, size_t copy_count);
size_t get_total_copy_count(void);
int is_freed(const void *pointer);
