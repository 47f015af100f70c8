/* libnvidia-encode.so.1: accepts only low-latency, intra-only, constant-QP NV12 sessions.
   A frame is encoded only when the host waits for it, which exposes inputs modified in flight. */
#include <ffnvcodec/nvEncodeAPI.h>

#include "stand_in.h"

#define INVALID NV_ENC_ERR_INVALID_PARAM
#define SAME_GUID(a, b) (memcmp(&(a), &(b), sizeof(GUID)) == 0)
#define PRESET_QP 51

typedef struct { int hevc, qp, width, height, in_flight; CUstream stream; } Session;
typedef struct {
    NV_ENC_PIC_PARAMS frame;
    size_t preceding_copy_count;
    int in_flight;
    uint8_t *bytes;
} Bitstream;

static NVENCSTATUS return_success() { return NV_ENC_SUCCESS; }
static const char *get_last_error() { return "stand-in driver"; }

static NVENCSTATUS open_session(NV_ENC_OPEN_ENCODE_SESSION_EX_PARAMS *params, void **session) {
    if (!controls.has_encoder) return NV_ENC_ERR_UNSUPPORTED_DEVICE;
    if (controls.live_session_count >= controls.session_cap)
        return NV_ENC_ERR_INCOMPATIBLE_CLIENT_KEY;
    controls.live_session_count++;
    *session = calloc(1, sizeof(Session));
    return NV_ENC_SUCCESS;
}

static NVENCSTATUS close_session(void *session) {
    if (!session) return NV_ENC_SUCCESS;
    REQUIRE(((Session *)session)->in_flight == 0, INVALID);
    controls.live_session_count--;
    free(session);
    return NV_ENC_SUCCESS;
}

static NVENCSTATUS get_capability(void *session, GUID codec, NV_ENC_CAPS_PARAM *query, int *value) {
    switch (query->capsToQuery) {
    case NV_ENC_CAPS_WIDTH_MAX:
    case NV_ENC_CAPS_HEIGHT_MAX: *value = 4096; break;
    case NV_ENC_CAPS_WIDTH_MIN: *value = 145; break;
    case NV_ENC_CAPS_HEIGHT_MIN: *value = 49; break;
    case NV_ENC_CAPS_NUM_ENCODER_ENGINES: *value = controls.encoder_count; break;
    default: *value = 1;
    }
    return NV_ENC_SUCCESS;
}

/* Defaults that `initialise_encoder` rejects, to expose a keyword that the wrapper ignores. */
static NVENCSTATUS get_preset(void *session, GUID codec, GUID name, NV_ENC_TUNING_INFO tuning,
                              NV_ENC_PRESET_CONFIG *out) {
    out->presetCfg.gopLength = 250;
    out->presetCfg.frameIntervalP = 4;
    out->presetCfg.rcParams.rateControlMode = NV_ENC_PARAMS_RC_VBR;
    out->presetCfg.rcParams.constQP = (NV_ENC_QP){PRESET_QP, PRESET_QP, PRESET_QP};
    return NV_ENC_SUCCESS;
}

static NVENCSTATUS get_untuned_preset(void *session, GUID codec, GUID name,
                                      NV_ENC_PRESET_CONFIG *out) {
    return get_preset(session, codec, name, NV_ENC_TUNING_INFO_UNDEFINED, out);
}

static NVENCSTATUS initialise_encoder(void *handle, NV_ENC_INITIALIZE_PARAMS *params) {
    NV_ENC_CONFIG *config = params->encodeConfig;
    NV_ENC_RC_PARAMS *rate = &config->rcParams;
    int hevc = SAME_GUID(params->encodeGUID, NV_ENC_CODEC_HEVC_GUID);
    int width = params->encodeWidth, height = params->encodeHeight;

    REQUIRE(hevc || SAME_GUID(params->encodeGUID, NV_ENC_CODEC_H264_GUID), INVALID);
    REQUIRE(SAME_GUID(params->presetGUID, NV_ENC_PRESET_P1_GUID), INVALID);
    REQUIRE(params->tuningInfo == NV_ENC_TUNING_INFO_ULTRA_LOW_LATENCY, INVALID);
    REQUIRE(width % 64 == 0 && width >= 256 && width <= 4096, INVALID);
    REQUIRE(height % 64 == 0 && height >= 256 && height <= 4096, INVALID);
    REQUIRE(config->frameIntervalP <= 1, INVALID);
    /* Drivers may refuse a GOP that is no longer than the B-frames plus one. */
    REQUIRE(config->gopLength > 1, INVALID);
    REQUIRE(rate->rateControlMode == NV_ENC_PARAMS_RC_CONSTQP, INVALID);
    REQUIRE(rate->constQP.qpIntra < PRESET_QP, INVALID);
    REQUIRE(!rate->enableAQ && !rate->enableTemporalAQ && !rate->enableLookahead, INVALID);

    Session *session = handle;
    *session = (Session){hevc, rate->constQP.qpIntra, width, height, 0, session->stream};
    controls.encoders_initialised++;
    return NV_ENC_SUCCESS;
}

static NVENCSTATUS set_streams(void *session, void *input, void *output) {
    ((Session *)session)->stream = *(CUstream *)input;
    return NV_ENC_SUCCESS;
}

static NVENCSTATUS create_bitstream(void *session, NV_ENC_CREATE_BITSTREAM_BUFFER *params) {
    params->bitstreamBuffer = calloc(1, sizeof(Bitstream));
    return NV_ENC_SUCCESS;
}

static NVENCSTATUS destroy_bitstream(void *session, NV_ENC_OUTPUT_PTR bitstream) {
    free(((Bitstream *)bitstream)->bytes);
    free(bitstream);
    return NV_ENC_SUCCESS;
}

static NVENCSTATUS register_input(void *session, NV_ENC_REGISTER_RESOURCE *params) {
    REQUIRE(params->bufferFormat == NV_ENC_BUFFER_FORMAT_NV12, INVALID);
    params->registeredResource = memcpy(malloc(sizeof *params), params, sizeof *params);
    return NV_ENC_SUCCESS;
}

static NVENCSTATUS unregister_input(void *session, NV_ENC_REGISTERED_PTR input) {
    free(input);
    return NV_ENC_SUCCESS;
}

static NVENCSTATUS map_input(void *session, NV_ENC_MAP_INPUT_RESOURCE *params) {
    params->mappedResource = params->registeredResource;
    return NV_ENC_SUCCESS;
}

static NVENCSTATUS encode_picture(void *handle, NV_ENC_PIC_PARAMS *params) {
    const uint32_t self_contained = NV_ENC_PIC_FLAG_FORCEIDR | NV_ENC_PIC_FLAG_OUTPUT_SPSPPS;
    if (params->encodePicFlags & NV_ENC_PIC_FLAG_EOS) return NV_ENC_SUCCESS;
    Bitstream *output = params->outputBitstream;
    if (controls.frames_until_failure == 0) return NV_ENC_ERR_NOT_ENOUGH_BUFFER;
    if (controls.frames_until_failure > 0) controls.frames_until_failure--;
    REQUIRE((params->encodePicFlags & self_contained) == self_contained, INVALID);
    REQUIRE(!output->in_flight, INVALID);
    *output = (Bitstream){*params, get_total_copy_count(), 1, output->bytes};
    ((Session *)handle)->in_flight++;
    controls.frames_in_flight++;
    return NV_ENC_SUCCESS;
}

static void reconstruct_frame(Session *session, NV_ENC_LOCK_BITSTREAM *picture, uint8_t *nv12,
                              NV_ENC_REGISTER_RESOURCE *target) {
    int width, height;
    controls.decode(session->hevc, picture->bitstreamBufferPtr, picture->bitstreamSizeInBytes,
                    &width, &height, nv12, session->width * session->height * 3 / 2);
    for (int row = 0; row < height * 3 / 2; row++)
        memcpy((uint8_t *)target->resourceToRegister + row * target->pitch, nv12 + row * width,
               width);
}

static NVENCSTATUS lock_bitstream(void *handle, NV_ENC_LOCK_BITSTREAM *params) {
    Session *session = handle;
    Bitstream *output = params->outputBitstream;
    NV_ENC_REGISTER_RESOURCE *input = output->frame.inputBuffer;
    REQUIRE(output->in_flight && !is_freed(input->resourceToRegister), INVALID);
    run_stream_until(session->stream, output->preceding_copy_count);

    int width = session->width, rows = session->height * 3 / 2, capacity = 2 * width * rows;
    uint8_t *nv12 = malloc(width * rows);
    for (int row = 0; row < rows; row++)
        memcpy(nv12 + row * width, (uint8_t *)input->resourceToRegister + row * input->pitch,
               width);
    params->bitstreamBufferPtr = output->bytes = realloc(output->bytes, capacity);
    params->bitstreamSizeInBytes = controls.encode(session->hevc, session->qp, width,
                                                   session->height, nv12, output->bytes, capacity);
    params->outputTimeStamp = output->frame.inputTimeStamp;
    params->pictureType = NV_ENC_PIC_TYPE_IDR;
    if (output->frame.encodePicFlags & NV_ENC_PIC_FLAG_OUTPUT_RECON_FRAME)
        reconstruct_frame(session, params, nv12, output->frame.outputReconBuffer);
    free(nv12);

    output->in_flight = 0;
    session->in_flight--;
    controls.frames_in_flight--;
    controls.frames_encoded++;
    return params->bitstreamSizeInBytes ? NV_ENC_SUCCESS : NV_ENC_ERR_GENERIC;
}

NVENCSTATUS NvEncodeAPIGetMaxSupportedVersion(uint32_t *version) {
    *version = NVENCAPI_MAJOR_VERSION << 4 | NVENCAPI_MINOR_VERSION;
    return NV_ENC_SUCCESS;
}

/* Omitted entries stay null, so a call to one crashes rather than going unnoticed. */
NVENCSTATUS NvEncodeAPICreateInstance(NV_ENCODE_API_FUNCTION_LIST *api) {
    api->nvEncOpenEncodeSession = (void *)return_success;
    api->nvEncOpenEncodeSessionEx = open_session;
    api->nvEncDestroyEncoder = close_session;
    api->nvEncGetEncodeCaps = get_capability;
    api->nvEncGetEncodePresetConfig = get_untuned_preset;
    api->nvEncGetEncodePresetConfigEx = get_preset;
    api->nvEncInitializeEncoder = initialise_encoder;
    api->nvEncSetIOCudaStreams = set_streams;
    api->nvEncCreateBitstreamBuffer = create_bitstream;
    api->nvEncDestroyBitstreamBuffer = destroy_bitstream;
    api->nvEncRegisterResource = register_input;
    api->nvEncUnregisterResource = unregister_input;
    api->nvEncMapInputResource = map_input;
    api->nvEncUnmapInputResource = (void *)return_success;
    api->nvEncEncodePicture = encode_picture;
    api->nvEncLockBitstream = lock_bitstream;
    api->nvEncUnlockBitstream = (void *)return_success;
    api->nvEncGetLastErrorString = (void *)get_last_error;
    return NV_ENC_SUCCESS;
}
