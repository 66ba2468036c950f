//! The fields that need `trust_hints`.

use warmpath_core::inspect::{FormSteering, Inspector, Steering};
use warmpath_core::model::Api::{self, *};
#[cfg(target_arch = "wasm32")]
use wasm_bindgen_test::wasm_bindgen_test as test;

use crate::inspect;

fn steering(api: Api, members: &str) -> Steering {
    inspect(api, format!("{{{members}}}")).unwrap().steering
}

#[test]
#[rustfmt::skip]
fn a_field_that_steers_is_named_wherever_the_engine_reads_it() {
    for (api, members, field) in [
        (Chat, r#""kv_transfer_params": {"remote_host": "h"}"#, "kv_transfer_params"),
        (Messages, r#""ec_transfer_params": {"a": {}}"#, "ec_transfer_params"),
        (Responses, r#""vllm_xargs": {"a": 1}"#, "vllm_xargs"),
        (Embeddings, r#""priority": -1"#, "priority"),
        (Other, r#""priority": "1""#, "priority"),
        (Chat, r#""priority": true"#, "priority"),
        (Chat, r#""pri\u006frity": 1, "priority": 0"#, "priority"),
        (Chat, r#""bootstrap_host": ["h"]"#, "bootstrap_host"),
        (Generate, r#""routed_dp_rank": 0"#, "routed_dp_rank"),
        (Generate, r#""encoder_urls": ["http://h"]"#, "encoder_urls"),
        (LlamaCpp, r#""id_slot": 0"#, "id_slot"),
        (Completions, r#""disaggregated_params": {"request_type": "generation_only"}"#, "disaggregated_params"),
        (TokenIds, r#""sampling_params": {"extra_args": {"a": 1}}"#, "sampling_params.extra_args"),
        (Vertex, r#""parameters": {"bootstrap_room": 1}, "parameters": {}"#, "bootstrap_room"),
        (Vertex, r#""parameters": {"rid": "a"}"#, "rid"),
        (MessageBatches, r#""requests": [{}, {"params": {"priority": 1}}]"#, "priority"),
        (OllamaChat, r#""keep_alive": 0"#, "keep_alive"),
        (OllamaGenerate, r#""KEEP_ALIVE": "0s", "prompt": """#, "keep_alive"),
    ] {
        assert_eq!(steering(api, members).refused, Some(field), "{members}");
    }
}

#[test]
fn a_harmless_value_or_place_passes() {
    for members in [
        r#""priority": 0, "priority": 0.0, "priority": "0", "priority": null"#,
        r#""kv_transfer_params": null, "vllm_xargs": {}, "lora": [], "bootstrap_host": """#,
        r#""id_slot": -1, "cache_prompt": true, "rid": null, "routed_dp_rank": null"#,
        r#""metadata": {"priority": 1}, "messages": [{"content": "\"priority\": 1", "rid": "a"}]"#,
    ] {
        assert_eq!(steering(Chat, members), Steering::default(), "{members}");
    }
    assert_eq!(steering(Other, r#""rid": "a""#), Steering::default());
}

#[test]
fn ids_and_advice_are_taken_out_and_all_else_stays() {
    let members = r#""rid": "a", "prompt" : "Hi","Keep_Alive":0, "a":1.50,"request_\u0069d":"b" "#;
    let seen = steering(OllamaGenerate, members);
    assert_eq!((seen.refused, seen.dropped), (None, Some("rid")));
    let body = Inspector::default().without_hints(format!("{{{members}}}").as_bytes());
    assert_eq!(body.unwrap(), br#"{ "prompt" : "Hi", "a":1.50 }"#);
}

#[test]
fn a_forms_field_is_found_however_it_is_spelled_or_cut() {
    let long = format!("{}name=a", " ".repeat(9000));
    for (parameters, steers) in [
        ("name=\"vllm_xargs\"", true),
        ("NAME = vllm_xargs", true),
        ("name=a;\nname=\"vllm\\_xargs\"", true),
        ("name*=utf-8''vllm%5Fxargs", true),
        ("name*0=vllm_; name*1=xargs", true),
        (&long, true),
        ("name=\"file\"; filename*=utf-8''vllm_xargs.wav", false),
        ("name=\"file\"; filename=\"C:\\a.wav\"", false),
    ] {
        let form = format!(
            "--b\r\nContent-Disposition: form-data; {parameters}\r\n\r\nvllm_xargs\n\r\n--b--"
        );
        for size in [1, 7, form.len()] {
            let mut search = FormSteering::default();
            let found = form
                .as_bytes()
                .chunks(size)
                .find_map(|chunk| search.find(chunk));
            assert_eq!(found.is_some(), steers, "{parameters} in chunks of {size}");
        }
    }
}
