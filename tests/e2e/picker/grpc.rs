//! Gateways other than Envoy, played by a gRPC client.

#[path = "../../../host-shim/src/picker/messages.rs"]
#[expect(dead_code, reason = "a client makes no answers")]
mod messages;

use std::net::SocketAddr;

use http::uri::PathAndQuery;
use serde_json::json;
use tokio::sync::mpsc;
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::client::Grpc;
use tonic::transport::{Channel, Endpoint};
use tonic::{Request, Streaming};
use tonic_prost::ProstCodec;

use self::messages::{
    Answer, HeaderMap, HeaderValue, HttpBody, HttpHeaders, Part, ProcessingRequest,
    ProcessingResponse, SERVICE,
};
use super::{DESTINATION, TOKEN};
use crate::harness::{CHAT, FakeFleet, Picker, chat, endless_chat, in_time, quick_fleet, text};

pub async fn connect(address: SocketAddr) -> Grpc<Channel> {
    let endpoint = Endpoint::from_shared(format!("http://{address}")).unwrap();
    let mut client = Grpc::new(endpoint.connect().await.unwrap());
    client.ready().await.unwrap();
    client
}

struct Exchange {
    sender: Option<mpsc::UnboundedSender<ProcessingRequest>>,
    answers: Streaming<ProcessingResponse>,
}

impl Exchange {
    async fn open(picker: &Picker, parts: impl IntoIterator<Item = Part>) -> Self {
        let (sender, messages) = mpsc::unbounded_channel();
        let path = PathAndQuery::try_from(format!("/{SERVICE}/Process")).unwrap();
        let request = Request::new(UnboundedReceiverStream::new(messages));
        let mut client = connect(picker.address).await;
        let answers = client.streaming(request, path, ProstCodec::default()).await;
        let exchange = Self {
            sender: Some(sender),
            answers: answers.unwrap().into_inner(),
        };
        parts.into_iter().for_each(|part| exchange.send(part));
        exchange
    }

    fn send(&self, part: Part) {
        let message = ProcessingRequest {
            part: Some(part),
            ..ProcessingRequest::default()
        };
        self.sender.as_ref().unwrap().send(message).unwrap();
    }

    async fn next(&mut self) -> Option<Answer> {
        let message = in_time("an answer", self.answers.message()).await;
        message.unwrap()?.answer
    }

    async fn destination(&mut self) -> String {
        let Some(Answer::RequestHeaders(answer)) = self.next().await else {
            panic!("the headers were not answered first");
        };
        let mut set = answer.response.header_mutation.unwrap().set_headers;
        set.retain(|option| option.header.key == DESTINATION);
        String::from_utf8(set.remove(0).header.raw_value).unwrap()
    }

    /// The next chunk of either body, and whether it is the last.
    async fn chunk(&mut self) -> (String, bool) {
        let Some(Answer::RequestBody(answer) | Answer::ResponseBody(answer)) = self.next().await
        else {
            panic!("no chunk came");
        };
        let mutation = answer.response.body_mutation.unwrap();
        let chunk = mutation.streamed_response.unwrap();
        let text = String::from_utf8(chunk.body.into()).unwrap();
        (text, chunk.end_of_stream)
    }

    /// What NGINX Gateway Fabric does for each request.
    async fn ask_like_nginx(picker: &Picker, body: Option<String>) -> Self {
        let first = Part::RequestHeaders(headers(&[("Content-Type", "application/json")]));
        let body = body.map(|body| Part::RequestBody(chunk(&body, true)));
        let mut exchange = Self::open(picker, [first].into_iter().chain(body)).await;
        exchange.sender = None;
        exchange
    }
}

fn headers(pairs: &[(&str, &str)]) -> HttpHeaders {
    let header = |(key, value): &(&str, &str)| HeaderValue {
        key: (*key).into(),
        value: (*value).into(),
        raw_value: Vec::new(),
    };
    HttpHeaders {
        headers: HeaderMap {
            headers: pairs.iter().map(header).collect(),
        },
        end_of_stream: false,
    }
}

fn chunk(text: &str, end_of_stream: bool) -> HttpBody {
    HttpBody {
        body: text.to_owned().into(),
        end_of_stream,
    }
}

fn chat_headers() -> Part {
    Part::RequestHeaders(headers(&[
        (":method", "POST"),
        (":path", CHAT),
        ("content-type", "application/json"),
    ]))
}

fn stream_headers() -> Part {
    let kind = ("content-type", "text/event-stream");
    Part::ResponseHeaders(headers(&[(":status", "200"), kind]))
}

#[tokio::test]
async fn a_gateway_that_sends_no_path_and_shows_no_reply_still_gets_affinity() {
    let fleet = quick_fleet(4).await;
    let picker = Picker::start_with(json!({"replicas": fleet.urls()}), &["--no-tls"]).await;
    picker.admin.serves(&fleet.urls()).await;
    let bodies = [
        chat(&text(1, 3000)),
        json!({"model": "sim", "prompt": text(2, 3000)}),
        json!({"model": "sim", "input": text(3, 3000)}),
    ];
    let mut rounds = Vec::new();
    for round in 0..3 {
        let mut destinations = vec![String::new(); bodies.len()];
        // In another order each time, so that a rotation would not give the same replicas.
        for index in (0..bodies.len()).map(|index| (index + round) % bodies.len()) {
            let body = bodies[index].to_string();
            let mut exchange = Exchange::ask_like_nginx(&picker, Some(body)).await;
            destinations[index] = exchange.destination().await;
            assert!(exchange.next().await.is_none());
        }
        rounds.push(destinations);
        picker.admin.idle().await;
    }
    assert!(rounds.iter().all(|round| *round == rounds[0]), "{rounds:?}");

    let mut bodiless = Exchange::ask_like_nginx(&picker, None).await;
    let url = format!("http://{}", bodiless.destination().await);
    assert!(fleet.urls().contains(&url));
}

#[tokio::test]
async fn a_request_keeps_waiting_after_such_a_gateway_has_half_closed() {
    let fleet = FakeFleet::start(1);
    let picker = Picker::start_with(fleet.one_at_a_time(json!({})), &["--no-tls"]).await;
    let body = Part::RequestBody(chunk(&chat("first").to_string(), true));
    let mut running = Exchange::open(&picker, [chat_headers(), body]).await;
    running.destination().await;
    let mut waiter = Exchange::ask_like_nginx(&picker, Some(chat("second").to_string())).await;
    picker.admin.waiting_becomes(1).await;
    running.sender = None;
    assert_eq!(waiter.destination().await, fleet[0].address.to_string());
    picker.admin.idle().await;
}

#[tokio::test]
async fn trailers_and_empty_last_chunks_end_their_bodies() {
    let fleet = FakeFleet::start(1);
    let picker = Picker::start_with(json!({"replicas": fleet.urls()}), &["--no-tls"]).await;
    let body = endless_chat("hello").to_string();
    for has_trailers in [false, true] {
        let ends = match has_trailers {
            true => [Part::RequestTrailers(()), Part::ResponseTrailers(())],
            false => [Part::RequestBody, Part::ResponseBody].map(|part| part(chunk("", true))),
        };
        let [request_end, reply_end] = ends;
        let parts = [
            chat_headers(),
            Part::RequestBody(chunk(&body, false)),
            request_end,
        ];
        let mut exchange = Exchange::open(&picker, parts).await;
        exchange.destination().await;
        assert_eq!(exchange.chunk().await, (body.clone(), !has_trailers));
        if has_trailers {
            let answer = exchange.next().await;
            assert!(matches!(answer, Some(Answer::RequestTrailers(()))));
        }
        let events = format!("{TOKEN}data: [DONE]\n\n");
        exchange.send(stream_headers());
        exchange.send(Part::ResponseBody(chunk(&events, false)));
        let answer = exchange.next().await;
        assert!(matches!(answer, Some(Answer::ResponseHeaders(_))));
        assert_eq!(exchange.chunk().await, (events, false));
        exchange.send(reply_end);
        if has_trailers {
            let answer = exchange.next().await;
            assert!(matches!(answer, Some(Answer::ResponseTrailers(()))));
        } else {
            assert_eq!(exchange.chunk().await, (String::new(), true));
        }
        assert!(exchange.next().await.is_none());
        picker.admin.idle().await;
    }
}

/// agentgateway would turn a reset into a clean end.
#[tokio::test]
async fn a_stream_that_stops_short_gets_an_error_event_before_its_reset() {
    let fleet = FakeFleet::start(1);
    let picker = Picker::start_with(json!({"replicas": fleet.urls()}), &["--no-tls"]).await;
    let body = Part::RequestBody(chunk(&endless_chat("hello").to_string(), true));
    let token = Part::ResponseBody(chunk(TOKEN, false));
    let mut exchange =
        Exchange::open(&picker, [chat_headers(), body, stream_headers(), token]).await;
    exchange.destination().await;
    exchange.chunk().await;
    exchange.next().await;
    assert_eq!(exchange.chunk().await.0, TOKEN);
    exchange.send(Part::ResponseBody(chunk("", true)));
    let (event, is_last) = exchange.chunk().await;
    assert!(event.contains("event: error") && !is_last, "{event}");
    assert!(matches!(exchange.next().await, Some(Answer::Immediate(_))));
    picker.admin.idle().await;
}

#[tokio::test]
async fn messages_out_of_order_get_an_error_and_leave_nothing_booked() {
    let fleet = FakeFleet::start(1);
    let picker = Picker::start_with(json!({"replicas": fleet.urls()}), &["--no-tls"]).await;
    let body = || Part::RequestBody(chunk(&chat("hello").to_string(), true));
    let reply = || Part::ResponseBody(chunk("{}", true));
    let scripts = [
        vec![body()],
        vec![stream_headers()],
        vec![chat_headers(), chat_headers()],
        vec![chat_headers(), body(), reply()],
    ];
    for parts in scripts {
        let (mut exchange, mut last) = (Exchange::open(&picker, parts).await, None);
        while let Some(answer) = exchange.next().await {
            last = Some(answer);
        }
        assert!(matches!(last, Some(Answer::Immediate(error)) if error.status.code == 500));
    }
    picker.admin.idle().await;
}
