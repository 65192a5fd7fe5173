// Streams a chat answer from Baton under a deadline, and can cancel it part-way. docs/api.md says how to build it.
package main

import (
	"context"
	"flag"
	"fmt"
	"io"
	"log"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	batonv1 "baton/v1"
)

var (
	address     = flag.String("address", "127.0.0.1:50051", "Baton's gRPC address")
	question    = flag.String("question", "What is the capital of France?", "what to ask")
	maxTokens   = flag.Int("max-tokens", 64, "the longest answer")
	timeout     = flag.Duration("timeout", time.Minute, "the deadline of the whole call")
	cancelAfter = flag.Int("cancel-after", 0, "cancel the call after this many tokens; 0 never does")
)

func main() {
	flag.Parse()
	log.SetFlags(0)

	// From gRPC 1.63 on, this is better written with grpc.NewClient and insecure.NewCredentials.
	connection, err := grpc.Dial(*address, grpc.WithInsecure())
	if err != nil {
		log.Fatal(err)
	}
	defer connection.Close()

	if err := ask(batonv1.NewInferenceServiceClient(connection)); err != nil {
		failure := status.Convert(err)
		log.Fatalf("\n%s: %s", failure.Code(), failure.Message())
	}
}

func ask(client batonv1.InferenceServiceClient) error {
	// Baton stops the work when the deadline passes, or when cancel is called.
	ctx, cancel := context.WithTimeout(context.Background(), *timeout)
	defer cancel()

	chat := &batonv1.Chat{Messages: []*batonv1.ChatMessage{{Role: "user", Content: *question}}}
	stream, err := client.GenerateStream(ctx, &batonv1.GenerateRequest{
		Input:     &batonv1.GenerateRequest_Chat{Chat: chat},
		MaxTokens: proto.Int32(int32(*maxTokens)),
		Sampling:  &batonv1.Sampling{Temperature: proto.Float64(0)},
	})
	if err != nil {
		return err
	}
	// A refused call has no header. Recv returns its error.
	if header, _ := stream.Header(); len(header.Get("x-baton-request-id")) > 0 {
		log.Printf("request %s", header.Get("x-baton-request-id")[0])
	}

	tokens := 0
	for {
		message, err := stream.Recv()
		if err == io.EOF {
			return nil
		}
		if err != nil {
			return err
		}
		for _, choice := range message.Choices {
			fmt.Print(choice.Text)
			tokens += len(choice.TokenIds)
		}
		if message.Usage != nil {
			log.Printf("\n%d tokens from %s", message.Usage.OutputTokens, message.Route.DecodeWorker)
		} else if *cancelAfter > 0 && tokens >= *cancelAfter {
			cancel()
			log.Printf("\ncancelled after %d tokens", tokens)
			return nil
		}
	}
}
