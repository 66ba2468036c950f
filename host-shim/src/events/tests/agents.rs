//! Prompts with tools, under templates that have the habits of real ones.

use serde_json::{Value, json};
use warmpath_control::kv_events::{CacheUpdate, Chain, Namespace};
use warmpath_core::Time;
use warmpath_core::inspect::Inspector;
use warmpath_core::model::Api;

use crate::events::delimiters::Delimiters;
use crate::events::{PromptHasher, Template, VocabCache};

/// Lists the tools in the system's turn, trims texts, and puts results in a turn of the user.
const NESTING: &str = "<s>system
{% if messages[0].role == 'system' %}{{ messages[0].content|trim }}{% endif %}
{%- if tools %}

Call any of these functions: {% for tool in tools %}{{ tool|tojson }}{% endfor %}{% endif %}</s>
{% for it in messages if it.role != 'system' %}<s>
{%- if it.role == 'tool' %}user\n<result>{{ it.content|trim }}</result>
{%- else %}{{ it.role }}\n{{ it.content|trim }}
{%- for call in it.tool_calls %}<call>{{ call.function.arguments }}</call>{% endfor %}
{%- endif %}</s>
{% endfor %}<s>assistant\n";

/// Has a default system prompt, keeps only the tools' names, and heads a result with its call's id.
const NAMING: &str = "
{%- if tools %}[functions]{% for tool in tools %}{{ tool.function.name }};{% endfor %}{% endif %}
{%- if messages[0].role != 'system' %}[end][system]Be kind.{% endif %}
{%- for it in messages %}[end][{{ it.role }}]
{%- if it.role == 'tool' %}From {{ it.tool_call_id }}:\n{% endif %}{{ it.content }}
{%- endfor %}[end][assistant]";

/// Writes results as JSON strings.
const QUOTING: &str = "
{%- if tools %}<|functions|>{{ tools|tojson }}<|stop|>{% endif %}
{%- for it in messages %}<|{{ it.role }}|>
{%- if it.role == 'tool' %}{{ it.content|tojson }}{% else %}{{ it.content }}{% endif %}<|stop|>
{%- endfor %}<|assistant|>";

const TEMPLATES: [&str; 3] = [NESTING, NAMING, QUOTING];

fn render(template: &str, request: &Value) -> String {
    let environment = minijinja::Environment::new();
    environment.render_str(template, request).unwrap()
}

fn learn(template: &str) -> Delimiters {
    let rendered = |sample| Some(render(template, &sample));
    Delimiters::learn(&Vec::from_iter(
        Delimiters::samples().into_iter().map(rendered),
    ))
}

fn request(system: Option<&str>, results: &[&str]) -> Value {
    let mut messages = Vec::from_iter(system.map(|it| json!({"role": "system", "content": it})));
    messages.push(json!({"role": "user", "content": "Mend the build."}));
    for (index, result) in results.iter().enumerate() {
        let id = format!("call_{index}");
        let call = json!({"id": id, "function": {"name": "read", "arguments": "{\"all\": true}"}});
        messages.push(json!({"role": "assistant", "content": "Reading.", "reasoning": "Hm.", "tool_calls": [call]}));
        messages.push(json!({"role": "tool", "tool_call_id": id, "content": result}));
    }
    let tool = |name| json!({"type": "function", "function": {"name": name, "parameters": {}}});
    json!({"model": "m", "tools": [tool("read"), tool("write")], "messages": messages})
}

fn last_key(request: &Value) -> u64 {
    let inspection = Inspector::default().inspect(Api::Chat, request.to_string().as_bytes());
    inspection.unwrap().anchors[0].key
}

/// The anchors that are read from `text`, in tokens of one byte each. Only ASCII tokens have a text.
fn keys_in(template: &str, text: &str) -> Vec<u64> {
    let mut learned = Template::default();
    learned.with_tools = learn(template);
    let texts = (0..128_u8).map(|byte| (byte.into(), char::from(byte).into()));
    let mut hasher = PromptHasher::new("m".into(), false, VocabCache::of(learned, texts).into());
    let chain = Chain {
        tokens: text.bytes().map(u32::from).collect(),
        namespace: Namespace::default(),
        used: Time::default(),
    };
    let mut update = CacheUpdate::default();
    hasher.read(&chain, &mut update);
    let anchors = update.stores.iter().filter(|stored| stored.tokens == 1);
    anchors.map(|stored| stored.hashes[0]).collect()
}

#[test]
fn every_turn_of_an_agent_is_read_back_into_its_last_anchor() {
    let file = "let name = \"value\";\n".repeat(50);
    let results = [&*file, "ok", "", &file[..300], "done\n"];
    for template in TEMPLATES {
        for system in [None, Some("Be brief.")] {
            for turns in 0..=results.len() {
                let request = request(system, &results[..turns]);
                let text = render(template, &request) + "Let me read the next one.";
                assert_eq!(keys_in(template, &text), [last_key(&request)], "{text}");
            }
        }
    }
}

#[test]
fn a_prompt_is_found_although_its_last_tokens_are_not_stored() {
    for length in (500..800).step_by(37) {
        let request = request(None, &[&"a".repeat(length)]);
        let text = render(NAMING, &request);
        for unstored in [5, 60, 128] {
            let keys = keys_in(NAMING, &text[..text.len() - unstored]);
            assert!(
                keys.contains(&last_key(&request)),
                "{length} less {unstored}"
            );
        }
    }
}

#[test]
fn an_unreadable_text_hides_only_the_anchors_that_cover_it() {
    let long = "a".repeat(100);
    for (later, is_found) in [(2, false), (3, true)] {
        let request = request(None, &[vec!["é"], vec![&*long; later]].concat());
        let keys = keys_in(NESTING, &render(NESTING, &request));
        assert_eq!(keys == [last_key(&request)], is_found);
    }
}

#[test]
fn only_a_prompt_that_shows_tools_is_read_for_anchors() {
    let chat = json!({"messages": [{"role": "user", "content": "Which functions can I call?"}]});
    for template in TEMPLATES {
        assert!(!learn(template).has_tools(&render(template, &chat)));
    }
    let toolless = "{% for it in messages %}<{{ it.role }}>{{ it.content }}{% endfor %}";
    assert!(!learn(toolless).has_tools(&render(toolless, &request(None, &["ok"]))));
    let rejected = vec![None; Delimiters::samples().len()];
    assert_eq!(Delimiters::learn(&rejected), Delimiters::default());
}
